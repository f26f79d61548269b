// NCCL's calls, at the least forgiving that its documentation allows: making a communicator, its first
// transfer to a peer or by an algorithm, and destroying it each wait for the other ranks. Those first
// transfers also take memory, which stays taken until the communicator ends.
#include <nccl.h>
#include <unistd.h>

#include <set>

#include "simulated_gpu/machine.h"

using braid::simulated::Bytes;
using braid::simulated::Call;
using braid::simulated::Clique;
using braid::simulated::Gpu;
using braid::simulated::Machine;
using braid::simulated::machine;
using braid::simulated::network_folder;

struct ncclComm {
  Clique* clique;
  Gpu* gpu;
  int rank;
  bool open = true;
  std::set<int> connected;  // Peers, and the two algorithms.
  int64_t bytes = 0;
  std::map<std::pair<bool, int>, int64_t> calls;  // By whether they receive, and by peer.
};

namespace {

constexpr int by_ring = -1;
constexpr int by_tree = -2;
constexpr size_t most_bytes_by_tree = 1024;

// The calls that this thread has made since `ncclGroupStart`.
struct Group {
  int depth = 0;
  braid::simulated::Transfer calls;
  cudaStream_t stream = nullptr;
  bool connects = false;
  bool is_out_of_memory = false;
  std::vector<ncclComm_t> aborts;
};

thread_local Group group;

ncclResult_t verdict() { return machine().fault.empty() ? ncclSuccess : ncclInvalidUsage; }

bool is_usable(ncclComm_t comm) {
  if (!comm->open) {
    machine().fail("a communicator was used after its end");
  }
  return comm->open;
}

void close(ncclComm_t comm) {
  comm->open = false;
  comm->gpu->nccl_bytes -= comm->bytes;
  --machine().open_communicators;
  machine().changed.notify_all();
}

void abort_together(const std::vector<ncclComm_t>& comms) {
  for (ncclComm_t comm : comms) {
    if (!is_usable(comm)) {
      return;
    }
    comm->clique->aborted = true;
    for (auto& transfer : comm->gpu->queue) {
      std::erase_if(transfer, [&](const Call& call) { return call.clique == comm->clique; });
    }
    close(comm);
  }
  for (ncclComm_t comm : comms) {
    if (!std::ranges::all_of(comm->gpu->queue, &braid::simulated::Transfer::empty)) {
      machine().fail("an abort would wait for ever on another communicator's kernel");
    }
    comm->gpu->in_flight.clear();
  }
}

void connect(ncclComm_t comm, int way) {
  if (!comm->connected.insert(way).second) {
    return;
  }
  group.connects = true;
  ++comm->gpu->connections_made;
  if (machine().connection_bytes > comm->gpu->free_bytes()) {
    group.is_out_of_memory = true;
    return;
  }
  comm->bytes += machine().connection_bytes;
  comm->gpu->nccl_bytes += machine().connection_bytes;
}

ncclResult_t submit(Call::Kind kind, ncclComm_t comm, int peer, size_t count, ncclDataType_t type,
                    const void* from, void* to, cudaStream_t stream) {
  constexpr std::array types = {at::kByte,  at::kInt,    at::kLong,    at::kHalf,
                                at::kFloat, at::kDouble, at::kBFloat16};
  ncclGroupStart();
  {
    const std::scoped_lock lock(machine().mutex);
    const size_t part = count * c10::elementSize(types.at(type));
    const size_t whole = part * comm->clique->size;
    const Bytes source(static_cast<std::byte*>(const_cast<void*>(from)), from == nullptr ? 0
                                                                         : kind == Call::Kind::reduce_scatter
                                                                             ? whole
                                                                             : part);
    const Bytes target(static_cast<std::byte*>(to), to == nullptr                    ? 0
                                                    : kind == Call::Kind::all_gather ? whole
                                                                                     : part);
    const auto [larger, smaller] =
        kind == Call::Kind::all_gather ? std::pair(target, source) : std::pair(source, target);
    const size_t offset = larger.size() == part ? 0 : part * comm->rank;
    if (!smaller.empty() && smaller.data() >= larger.data() &&
        smaller.data() < larger.data() + larger.size() && smaller.data() != larger.data() + offset) {
      machine().fail("a collective's buffers overlap, but not as one in place");
    }
    if (is_usable(comm)) {
      group.calls.push_back({kind, comm->clique, comm->rank, peer, count, types.at(type), source, target,
                             comm->calls[{kind == Call::Kind::receive, peer}]++});
    }
    if (stream != nullptr && stream->gpu != comm->gpu) {
      machine().fail("a stream belongs to another GPU");
    }
    group.stream = stream;
    connect(comm, peer >= 0                                                      ? peer
                  : kind == Call::Kind::all_reduce && part <= most_bytes_by_tree ? by_tree
                                                                                 : by_ring);
  }
  return ncclGroupEnd();
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array texts = {"no error",
                                "unhandled cuda error",
                                "unhandled system error",
                                "invalid usage",
                                "remote process exited or there was a network error",
                                "in progress"};
  return texts.at(result);
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  const std::scoped_lock lock(machine().mutex);
  return (copy = machine().fault).c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::scoped_lock lock(machine().mutex);
  static int64_t made = 0;
  id->number = (int64_t{::getpid()} << 32) + made++;
  return verdict();
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  // They are never freed, so that a late use is a fault and not a crash.
  static auto* const comms = new std::deque<ncclComm>;
  Machine::Lock lock(machine().mutex);
  Clique& clique = machine().cliques[id.number];
  clique.id = id.number;
  Gpu* gpu = &braid::simulated::current_gpu();
  if (std::ranges::any_of(clique.members, [&](const auto& member) { return member.second == gpu; })) {
    machine().fail("duplicate GPU");
  }
  if (!clique.members.emplace(rank, gpu).second || (clique.size != 0 && clique.size != size)) {
    machine().fail("a communicator's members disagree on their ranks");
  }
  if (gpu->host.transfers < gpu->transfers_started()) {
    machine().fail("a communicator was made while a transfer could be running");
  }
  clique.size = size;
  machine().changed.notify_all();
  machine().run_until(lock, [&] {
    return network_folder() ? have_all_joined(clique, rank) : std::ssize(clique.members) == size;
  });
  if (!machine().fault.empty()) {
    return verdict();
  }
  *comm = &comms->emplace_back(&clique, gpu, rank);
  ++machine().open_communicators;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::scoped_lock lock(machine().mutex);
  is_usable(comm);
  *state = comm->gpu->link_is_down ? ncclSystemError : comm->clique->aborted ? ncclRemoteError : verdict();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Machine::Lock lock(machine().mutex);
  if (!is_usable(comm)) {
    return verdict();
  }
  if (comm->gpu->host.transfers < comm->gpu->transfers_started()) {
    machine().fail("a communicator was destroyed while a transfer could be running");
  }
  ++comm->clique->leaving_nodes;
  close(comm);
  machine().run_until(lock, [&] {
    return comm->clique->leaving_nodes == std::ssize(comm->clique->members) || comm->clique->aborted;
  });
  return verdict();
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ncclGroupStart();
  group.aborts.push_back(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group.depth > 0) {
    return ncclSuccess;
  }
  Group ended = std::exchange(group, {});
  Machine::Lock lock(machine().mutex);
  abort_together(ended.aborts);
  if (ended.is_out_of_memory) {
    return ncclUnhandledCudaError;
  }
  if (ended.calls.empty()) {
    return verdict();
  }
  const Clique& clique = *ended.calls.front().clique;
  Gpu& gpu = *clique.members.at(ended.calls.front().rank);
  machine().start(gpu, ended.stream != nullptr ? ended.stream->clock : gpu.compute, std::move(ended.calls));
  if (ended.connects) {
    machine().run_until(lock, [&] { return gpu.queue.empty() || clique.aborted; });
  }
  return verdict();
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t /*operation*/, ncclComm_t comm, cudaStream_t stream) {
  return submit(Call::Kind::all_reduce, comm, -1, count, type, from, to, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t /*operation*/, ncclComm_t comm, cudaStream_t stream) {
  return submit(Call::Kind::reduce_scatter, comm, -1, count, type, from, to, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit(Call::Kind::all_gather, comm, -1, count, type, from, to, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(Call::Kind::send, comm, peer, count, type, from, nullptr, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(Call::Kind::receive, comm, peer, count, type, nullptr, to, stream);
}
