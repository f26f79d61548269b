// Matches the transfers at the fronts of the GPUs' queues, as NCCL's kernels would meet.
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <numeric>
#include <set>

#include "simulated_gpu/machine.h"

namespace braid::simulated {
namespace {

at::Tensor tensor_on(Bytes bytes, at::ScalarType type) {
  return at::from_blob(bytes.data(), {static_cast<int64_t>(bytes.size() / c10::elementSize(type))}, type);
}

std::string to_string(const Call& call) {
  constexpr std::array names = {"all-reduce", "reduce-scatter", "all-gather", "send", "receive", "download"};
  return fmt::format("rank {}'s {} of {} {}", call.rank, names.at(static_cast<size_t>(call.kind)), call.count,
                     c10::toString(call.type));
}

std::vector<int> partners_of(const Call& call) {
  if (!call.is_collective()) {
    return {call.peer};
  }
  std::vector<int> ranks(call.clique->size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// The first call at the front of `rank`'s queue that NCCL would pair with `call`, knowing nothing of sizes.
Call* counterpart(const Call& call, int rank) {
  Gpu& gpu = *call.clique->members.at(rank);
  if (gpu.queue.empty() || gpu.is_cut_off()) {
    return nullptr;
  }
  const auto found = std::ranges::find_if(gpu.queue.front(), [&](const Call& other) {
    if (other.clique != call.clique) {
      return false;
    }
    if (call.is_collective() || other.is_collective()) {
      return call.is_collective() == other.is_collective();
    }
    return other.peer == call.rank && other.kind != call.kind;
  });
  return found != gpu.queue.front().end() ? &*found : nullptr;
}

std::vector<at::Tensor> inputs_of(const std::vector<Call*>& calls) {
  std::vector<at::Tensor> inputs;
  for (const Call* call : calls) {
    if (!call->from.empty()) {
      inputs.push_back(tensor_on(call->from, call->type));
    }
  }
  return inputs;
}

void perform(const std::vector<Call*>& calls, const std::vector<at::Tensor>& inputs) {
  const Call& first = *calls.front();
  const bool sums = first.kind == Call::Kind::all_reduce || first.kind == Call::Kind::reduce_scatter;
  const at::Tensor result = sums ? at::stack(inputs).sum(0, false, first.type) : at::cat(inputs);
  if (sums && machine().corrupts_sums) {
    result[-1].add_(1);
  }
  const auto count = static_cast<int64_t>(first.count);
  for (const Call* call : calls) {
    if (call->to.empty()) {
      continue;
    }
    tensor_on(call->to, call->type)
        .copy_(first.kind == Call::Kind::reduce_scatter ? result.narrow(0, call->rank * count, count)
                                                        : result);
  }
}

// For a call whose partners, if it has any, are in other processes.
bool try_to_end_alone(Transfer& transfer, Call& call) {
  if (call.kind == Call::Kind::download) {
    std::ranges::copy(call.from, call.to.begin());
  } else if (const auto inputs = trade_through_files(call)) {
    perform({&call}, *inputs);
  } else {
    return false;
  }
  transfer.erase(transfer.begin() + (&call - transfer.data()));
  return true;
}

bool try_to_end(Machine& machine, Call& call) {
  std::vector<Call*> calls;
  if (!call.is_collective()) {
    calls.push_back(&call);
  }
  for (const int rank : partners_of(call)) {
    Call* other = counterpart(call, rank);
    if (other == nullptr) {
      return false;
    }
    if (other->count != call.count || other->type != call.type ||
        (call.is_collective() && other->kind != call.kind)) {
      machine.fail(fmt::format("mismatch: {} meets {}", to_string(call), to_string(*other)));
      return false;
    }
    calls.push_back(other);
  }
  perform(calls, inputs_of(calls));
  for (const Call* ended : calls) {
    Transfer& transfer = ended->clique->members.at(ended->rank)->queue.front();
    transfer.erase(transfer.begin() + (ended - transfer.data()));
  }
  return true;
}

// Whether, from `gpu`, following who waits for whom leads to `target`.
bool waits_on(const Gpu& gpu, const Gpu& target, std::set<const Gpu*>& seen) {
  if (gpu.queue.empty() || gpu.is_cut_off() || !seen.insert(&gpu).second) {
    return false;
  }
  for (const Call& call : gpu.queue.front()) {
    for (const int rank : partners_of(call)) {
      const Gpu& partner = *call.clique->members.at(rank);
      if (counterpart(call, rank) == nullptr && (&partner == &target || waits_on(partner, target, seen))) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

bool move_transfers(Machine& machine) {
  for (Gpu& gpu : machine.gpus) {
    if (gpu.queue.empty()) {
      continue;
    }
    if (gpu.queue.front().empty()) {
      gpu.queue.pop_front();
      ++gpu.transfers_ended;
      return true;
    }
    if (gpu.is_cut_off()) {
      continue;
    }
    for (Call& call : gpu.queue.front()) {
      const bool is_alone = network_folder() || call.kind == Call::Kind::download;
      if (is_alone ? try_to_end_alone(gpu.queue.front(), call) : try_to_end(machine, call)) {
        return true;
      }
    }
  }
  if (network_folder()) {
    return false;
  }
  for (const Gpu& gpu : machine.gpus) {
    if (std::set<const Gpu*> seen; waits_on(gpu, gpu, seen)) {
      machine.fail("deadlock: the ranks' transfers are in different orders, at " +
                   to_string(gpu.queue.front().front()));
    }
  }
  return false;
}

}  // namespace braid::simulated
