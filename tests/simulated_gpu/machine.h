// A machine with eight simulated GPUs, on which the real CUDA and NCCL sources run.
//
// A transfer is queued, and moves only once a thread has to wait for something. Compute runs as it is called,
// after whatever its stream has been told to wait for. Races are found by logical clocks and not by luck: a
// stream may touch a buffer only if events have ordered it after the last use by any other stream.
#pragma once

#include <ATen/core/Tensor.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/units.h"

namespace braid::simulated {

using Bytes = std::span<std::byte>;

/// How many of a GPU's computations and transfers are known to come before something.
struct Clock {
  int64_t computations = 0;
  int64_t transfers = 0;

  void advance_to(const Clock& other) {
    computations = std::max(computations, other.computations);
    transfers = std::max(transfers, other.transfers);
  }
};

struct Gpu;

/// The GPUs of one NCCL communicator, by rank. Across processes, each knows only its own.
struct Clique {
  int64_t id = 0;
  std::map<int, Gpu*> members;
  int size = 0;
  int leaving_nodes = 0;
  bool aborted = false;
};

/// One NCCL call, or a copy to the host, which has no clique.
struct Call {
  enum class Kind { all_reduce, reduce_scatter, all_gather, send, receive, download };

  Kind kind;
  Clique* clique;
  int rank;
  int peer;
  size_t count;
  at::ScalarType type;
  Bytes from;
  Bytes to;
  int64_t number = 0;  ///< Counts its communicator's collectives, or its sends or receives with that peer.

  bool is_collective() const { return kind < Kind::send; }
};

/// The calls of one kernel on a stream: a collective, or a group of sends and receives.
using Transfer = std::vector<Call>;

/// What a GPU has done with the memory that was allocated since a test began to count.
struct Traffic {
  std::map<std::string, int64_t> bytes;  ///< Read and written outside products and attention, by operation.
  int64_t launches = 0;                  ///< Of those operations.
  int64_t largest_allocation = 0;
  int64_t unaligned_products = 0;  ///< Large ones in 16 bits, which miss the fast kernels.
};

struct Gpu {
  // A test may set these.
  int capability = 90;
  int64_t memory_bytes = 16 * gibibyte;
  bool link_is_down = false;
  bool is_stalled = false;  ///< Its transfers never move, and NCCL reports nothing.
  bool has_new_cudnn = true;
  bool retries_each_allocation = false;
  int64_t allocations_until_refusal = -1;  ///< One is refused when this reaches 0.
  std::optional<Traffic> traffic;

  // And read these.
  int64_t host_waits = 0;  ///< How often the host has had to stop for the GPU.
  int64_t used_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t transfers_ended = 0;
  int64_t nccl_bytes = 0;  ///< Beside the tensors.
  int64_t connections_made = 0;
  int64_t uploads_beside_downloads = 0;
  int64_t allocator_retries = 0;

  struct Allocation {
    size_t bytes;
    int64_t last_computation;
    bool is_counted;
  };

  int64_t cap_bytes = INT64_MAX;
  Clock compute;  // The default stream.
  Clock host;
  std::deque<Transfer> queue;
  std::map<std::byte*, Allocation> allocations;
  std::multimap<int64_t, Bytes> in_flight;         // By transfer, until compute is ordered after it.
  std::multimap<int64_t, std::byte*> freed_after;  // Memory that a transfer has still to use.

  int64_t transfers_started() const { return transfers_ended + std::ssize(queue); }
  int64_t free_bytes() const { return memory_bytes - used_bytes - nccl_bytes; }
  bool is_cut_off() const { return link_is_down || is_stalled; }
};

/// Hold `mutex` to use any of this while ranks are running.
struct Machine {
  using Lock = std::unique_lock<std::mutex>;

  std::mutex mutex;
  std::condition_variable changed;
  std::array<Gpu, 8> gpus;
  std::map<int64_t, Clique> cliques;
  int64_t connection_bytes = 0;  ///< What NCCL takes as a communicator first uses an algorithm or a peer.
  int open_communicators = 0;
  std::string fault;  ///< The first rule that was broken. From then on every call fails.

  // Sabotage, to show that the event waits are needed.
  bool compute_ignores_events = false;
  bool transfers_ignore_events = false;
  bool corrupts_sums = false;

  void fail(const std::string& cause);
  /// Moves transfers along until `done`, or until there is a fault.
  void run_until(Lock& lock, const std::function<bool()>& done);
  /// Stops the host until the GPU has reached `point`.
  void wait_for(Lock& lock, Gpu& gpu, Clock point);
  /// Queues a transfer on a stream.
  void start(Gpu& gpu, Clock& stream, Transfer transfer);
  /// Forgets all but the memory that is still allocated.
  void reset();
};

Machine& machine();

/// Gives the calling thread its own `CUDA_VISIBLE_DEVICES`, as if it were a process.
void show_gpus(std::vector<int> numbers);
std::vector<int>& shown_gpus();
int& current_index();
Gpu& current_gpu();

/// These act on the current GPU's compute stream, and take the lock themselves.
void* allocate(size_t bytes);
void release(void* data);
/// Call this before reading or writing device memory. It throws if there is a fault.
void compute_on(const std::vector<Bytes>& buffers);
void wait_for_compute();

/// Adds an operation to the current GPU's traffic, if that is being counted.
void count_traffic(const std::string& operation, const std::vector<Bytes>& buffers);
/// Each from its start to the end of its allocation.
std::vector<Bytes> rest_of_allocations(std::vector<Bytes> starts);

/// A GPU's tensor as bytes, and as a tensor on the host in the same memory.
Bytes bytes_of(const at::Tensor& x);
at::Tensor as_host_memory(const at::Tensor& x);

/// Ends every transfer that is at the front of the queues of all who take part in it. Says if any moved.
bool move_transfers(Machine& machine);

/// Ranks that are processes meet in the folder `BRAID_SIMULATED_NETWORK`, and each transfer's data is a file
/// there. A test stalls a communicator's rank N by making the file `stall-N`, and keeps it from connecting by
/// making `absent-N`. While `driver-locked` exists, every query of an event blocks.
const std::optional<std::filesystem::path>& network_folder();
bool have_all_joined(const Clique& clique, int rank);
/// Offers the call's data, and gives what its partners have offered once all of them have.
std::optional<std::vector<at::Tensor>> trade_through_files(const Call& call);

}  // namespace braid::simulated

struct CUstream_st {
  braid::simulated::Gpu* gpu;
  braid::simulated::Clock clock;
};
