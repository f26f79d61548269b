// Small blocking collectives, with which ranks agree on something before any of them acts on it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/comm/communicator.h"
#include "support/error.h"

namespace braid::parallel {

/// A flat tensor of zeros that does not come from the tensors' allocator, so that ranks can still agree on
/// something when that is exhausted.
at::Tensor small_host_tensor(int64_t elements, at::ScalarType type);

/// Every rank's `text`, in rank order.
std::vector<std::string> gather_text(Communicator& group, const std::string& text);

/// The `text` of rank `root`.
std::string broadcast_text(Communicator& group, int root, const std::string& text);

/// Every rank's `numbers`, in rank order. All give the same count.
std::vector<std::vector<double>> gather_numbers(Communicator& group, const std::vector<double>& numbers);

/// The largest of each of `numbers` over the ranks: an all-reduce with max.
std::vector<double> largest_of(Communicator& group, std::vector<double> numbers);

/// The sum of each, in rank order, so that every rank gets the same bits.
std::vector<double> sum_of(Communicator& group, const std::vector<double>& numbers);

/// Whether `value` is true on any rank.
bool on_any_rank(Communicator& group, bool value);

void barrier(Communicator& group);

/// A group of the first `count` ranks, to be called by those alone.
std::unique_ptr<Communicator> first_ranks(Communicator& group, int count);

/// The errors of some ranks, which all ranks throw. Its status and message are the lowest rank's.
class RankError : public AgreedError {
 public:
  using Causes = std::map<int, std::string>;

  RankError(ExitStatus status, const std::string& message, Causes causes)
      : AgreedError(status, message), causes_(std::make_shared<Causes>(std::move(causes))) {}
  /// By rank.
  const Causes& causes() const { return *causes_; }

 private:
  std::shared_ptr<const Causes> causes_;
};

/// Runs `work`, which must not communicate. If it throws on any rank, all throw a `RankError`.
void with_synced_errors(Communicator& group, const std::function<void()>& work);

/// A rank has run out of memory, and all ranks throw this. It names the lowest. A job goes on after it, so it
/// must not unwind a group of GPUs, which would take it for a failure and abort NCCL.
class RankOutOfMemory : public AgreedError {
 public:
  explicit RankOutOfMemory(int rank)
      : AgreedError(ExitStatus::failed, fmt::format("rank {} ran out of memory", rank)), rank_(rank) {}
  int rank() const { return rank_; }

 private:
  int rank_;
};

/// Runs `work`, and returns the rank if that throws `RankOutOfMemory`.
std::optional<int> rank_out_of_memory_in(const std::function<void()>& work);

/// Runs `work`, and returns whether an allocator has ended it.
bool runs_out_of_memory(const std::function<void()>& work);

/// Throws `RankOutOfMemory` on all ranks if any `has_run_out`.
void require_memory(Communicator& group, bool has_run_out);

/// Both of these, for `work` that does not communicate.
inline void with_synced_allocations(Communicator& group, const std::function<void()>& work) {
  require_memory(group, runs_out_of_memory(work));
}

/// Runs `work` on the group of the first `count` ranks, while the others wait.
void on_first_ranks(Communicator& group, int count, const std::function<void(Communicator&)>& work);

/// Runs `work` on rank 0 alone, and gives all ranks its error.
void on_first_rank(Communicator& group, const std::function<void()>& work);

/// The same, and gives all ranks its result.
std::string ask_first_rank(Communicator& group, const std::function<std::string()>& work);

}  // namespace braid::parallel
