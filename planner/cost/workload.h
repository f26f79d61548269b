// The model and the batch that the planner plans for.
#pragma once

#include <map>
#include <unordered_map>

#include "parallel/plan/plan.h"

namespace braid::planner {

/// A number of weights, by what they cost.
struct WeightCount {
  int64_t trained = 0;  ///< These have a master copy, a gradient and moments.
  int64_t frozen = 0;

  WeightCount operator+(WeightCount other) const { return {trained + other.trained, frozen + other.frozen}; }
  WeightCount operator-(WeightCount other) const { return {trained - other.trained, frozen - other.frozen}; }
  WeightCount operator/(int64_t parts) const { return {trained / parts, frozen / parts}; }
};

/// The weights that one rank has, before ZeRO divides them. Fewer replicas hold the same experts than hold
/// the same other weights.
struct RankWeights {
  WeightCount dense;
  WeightCount experts;

  WeightCount total() const { return dense + experts; }
  /// What is left to a rank of whatever the plan's ZeRO stage shards.
  WeightCount sharded(const parallel::Plan& plan) const {
    return dense / plan.shards() + experts / plan.expert_shards();
  }

  RankWeights operator+(RankWeights other) const { return {dense + other.dense, experts + other.experts}; }
  RankWeights operator-(RankWeights other) const { return {dense - other.dense, experts - other.experts}; }
  /// Adds `count` weights of the bucket's kind.
  void add(const BucketSpec& bucket, int64_t count) {
    WeightCount& kind = bucket.has_experts ? experts : dense;
    (bucket.is_frozen ? kind.frozen : kind.trained) += count;
  }
};

/// A job as the planner sees it. It remembers its answers about the model, as a search asks for them again
/// and again, and so only one thread may use it. The spec must outlive it.
class Workload {
 public:
  /// The optimizer keeps `moments` numbers for each weight.
  Workload(const ModelSpec& spec, int64_t batch, int moments);

  const ModelSpec& spec() const { return *spec_; }
  int64_t batch() const { return batch_; }
  int moments() const { return moments_; }
  int64_t working_bytes() const { return element_bytes(spec_->precision); }
  int64_t master_bytes() const { return element_bytes(master_of(spec_->precision)); }
  /// What the gradient's norm and the update read and write for each weight.
  int64_t update_bytes() const {
    constexpr int fixed_passes = 4;  // The gradient is read twice, and the master weight is read and written.
    return (fixed_passes + 2 * moments_) * master_bytes() + working_bytes();
  }

  /// What an update moves to a GPU and back for each weight, if the moments are offloaded.
  int64_t offload_bytes() const { return 2 * master_bytes() * moments_; }

  /// Kinds of block are numbered in the order in which they first appear. Blocks without a backward pass are
  /// of kinds of their own.
  int kind_count() const { return static_cast<int>(examples_.size()); }
  int kind_of(int64_t block) const { return kinds_[block]; }
  int example_of(int kind) const { return examples_[kind]; }
  bool has_backward(int kind) const { return examples_[kind] >= first_trained_block_; }

  /// The sum of `value(kind)` over some blocks.
  template <class Value>
  auto sum(Range blocks, const Value& value) const {
    decltype(value(0)) total = 0;
    for (int kind = 0; kind < kind_count(); ++kind) {
      total += (before_[kind][blocks.end] - before_[kind][blocks.begin]) * value(kind);
    }
    return total;
  }

  /// Each kind of block on the first rank along every axis, which has the largest shards. One without a
  /// backward pass saves nothing.
  const std::vector<BlockDescription>& describe(const BlockShape& shape) const;
  /// The weights that such a rank has for some blocks. A tied weight counts once.
  RankWeights elements(Range blocks, int tensor, int expert = 1) const;

  /// By layer and expert, how often it has been chosen, as a multiple of the layer's mean.
  void set_expert_loads(std::vector<std::vector<double>> loads);
  /// How many times more work the busiest of `degree` ranks' experts have than `describe` says, in the mean
  /// over the layers. Until loads are set, it is that of a model that trains with a load-balancing loss.
  double expert_imbalance(int degree) const;
  /// The most bytes that a micro-batch of `samples` may have, given those of an average sample.
  int64_t at_capacity(int64_t sample_bytes, int64_t samples) const;
  /// As `LengthProfile::imbalance`.
  double imbalance(int64_t share) const;
  /// What crosses a pipeline cut for each sample.
  int64_t live_bytes(int64_t cut) const { return live_bytes_[cut]; }
  /// How much of that the receiving tensor group joins again. The rest stays divided by position.
  int64_t joined_bytes(int64_t cut, ActivationMemoryOptions activation_memory) const {
    return live_bytes_[cut] - (activation_memory.sequence_parallel ? divided_bytes_[cut] : 0);
  }

 private:
  struct Elements {
    std::vector<RankWeights> before;  // By block, in the buckets that one block has to itself.
    std::map<int, RankWeights> tied;  // By bucket.
  };

  const ModelSpec* spec_;
  int64_t batch_;
  int moments_;
  int first_trained_block_;
  std::vector<int> kinds_;
  std::vector<int> examples_;
  std::vector<std::vector<int>> before_;  // By kind and block: how many of the kind come before it.
  std::vector<std::vector<int>> users_;   // By bucket: its blocks.
  std::vector<int64_t> live_bytes_;
  std::vector<int64_t> divided_bytes_;
  std::vector<std::vector<double>> expert_loads_;
  // By the context and expert degrees and the spare replicas, and then by the rest of the shape.
  mutable std::map<std::array<int, 3>, std::unordered_map<int64_t, std::vector<BlockDescription>>>
      descriptions_;
  mutable std::unordered_map<int64_t, Elements> elements_;
  mutable std::map<int, double> expert_imbalances_;
};

}  // namespace braid::planner
