// A machine with eight simulated GPUs, on which the real CUDA and NCCL sources run.
//
// A transfer is queued, and moves only once a thread has to wait for something. Compute runs as it is called,
// after whatever its stream has been told to wait for. Races are found by logical clocks and not by luck: a
// stream may touch a buffer only if events have ordered it after the last use by any other stream.
#pragma once

#include <c10/core/ScalarType.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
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

/// The GPUs of one NCCL communicator, by rank.
struct Clique {
  std::map<int, Gpu*> members;
  int size = 0;
  int leavers = 0;
  bool aborted = false;
};

/// One NCCL call.
struct Call {
  enum class Kind { all_reduce, reduce_scatter, all_gather, send, receive };

  Kind kind;
  Clique* clique;
  int rank;
  int peer;
  size_t count;
  at::ScalarType type;
  Bytes from;
  Bytes to;

  bool is_collective() const { return kind < Kind::send; }
};

/// The calls of one kernel on a stream: a collective, or a group of sends and receives.
using Transfer = std::vector<Call>;

struct Gpu {
  // A test may set these.
  int capability = 90;
  int64_t memory_bytes = 16 * gibibyte;
  bool link_is_down = false;

  // And read these.
  int64_t host_waits = 0;  ///< How often the host has had to stop for the GPU.
  int64_t used_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t transfers_ended = 0;

  struct Allocation {
    size_t bytes;
    int64_t last_computation;
  };

  int64_t cap_bytes = INT64_MAX;
  Clock compute;  // The default stream.
  Clock host;
  std::deque<Transfer> queue;
  std::map<std::byte*, Allocation> allocations;
  std::multimap<int64_t, Bytes> in_flight;         // By transfer, until compute is ordered after it.
  std::multimap<int64_t, std::byte*> freed_after;  // Memory that a transfer has still to use.

  int64_t transfers_started() const { return transfers_ended + std::ssize(queue); }
};

/// Hold `mutex` to use any of this while ranks are running.
struct Machine {
  using Lock = std::unique_lock<std::mutex>;

  std::mutex mutex;
  std::condition_variable changed;
  std::array<Gpu, 8> gpus;
  std::deque<Clique> cliques;
  int open_communicators = 0;
  std::string fault;  ///< The first rule that was broken. From then on every call fails.

  // Sabotage, to show that the event waits are needed.
  bool compute_ignores_events = false;
  bool transfers_ignore_events = false;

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

/// Ends every transfer that is at the front of the queues of all who take part in it. Says if any moved.
bool move_transfers(Machine& machine);

}  // namespace braid::simulated

struct CUstream_st {
  braid::simulated::Gpu* gpu;
  braid::simulated::Clock clock;
};
