// A parallelization plan: the parallel degrees, ZeRO stage, micro-batch size and recompute.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "parallel/plan/spec.h"

namespace braid::parallel {

inline constexpr int rank_limit = 1 << 20;
inline constexpr int highest_zero_stage = 3;

/// Which ranks are adjacent, after those of a tensor group: a stage's replicas, or a replica's stages.
enum class RankPlacement { data_first, pipeline_first };
inline constexpr std::array placement_names = {"tensor-data-pipeline", "tensor-pipeline-data"};

/// The order of a pipeline's passes. docs/planner.md compares them.
enum class Schedule { one_f_one_b, interleaved, zero_bubble };
inline constexpr std::array schedule_names = {"1f1b", "interleaved", "zero-bubble"};

/// How a step's work is divided. Each field but `sample_group` is a key of a job's [parallel] table, and has
/// an entry in plan_fields.cpp.
struct Plan {
  int data = 1;
  int tensor = 1;  ///< With `stage_tensor`, the largest of those.
  int pipeline = 1;
  int zero = 0;
  int64_t micro_batch = 1;        ///< Its most samples. Packed ones count by `LengthProfile::capacity`.
  double recompute = 0;           ///< The fraction of layers with activation checkpointing.
  std::vector<int> stage_blocks;  ///< How many blocks each pipeline stage has.

  std::vector<int> stage_recompute;      ///< How many layers each stage recomputes, if not that fraction.
  std::vector<int64_t> replica_batches;  ///< Each replica's samples of a batch, if not an equal share.
  RankPlacement placement = RankPlacement::data_first;
  std::vector<Range> rank_order;  ///< The job's ranks in the order in which they are packed, if not 0, 1, 2…

  int64_t sample_group = 1;  ///< The model's. Shares and micro-batches are whole groups.
  bool offload = false;      ///< The optimizer's moments are kept in the host's memory, and not the GPU's.

  Schedule schedule = Schedule::one_f_one_b;
  int virtual_stages = 1;  ///< How many chunks each stage's blocks are in. Over 1 only if interleaved.
  int zero_group = 0;      ///< How many replicas share one copy of what ZeRO shards, if not all.
  bool sequence_parallel = false;
  bool selective_recompute = false;

  std::vector<int> stage_tensor;  ///< Each stage's tensor degree, if they are not all equal.

  int context = 1;  ///< How many replicas share each micro-batch's positions.
  int expert = 1;   ///< How many replicas share one copy of the experts.

  bool operator==(const Plan&) const = default;

  int tensor_of(int stage) const { return stage_tensor.empty() ? tensor : stage_tensor[stage]; }
  /// Sets `pipeline`, `tensor`, and `stage_tensor` if the degrees differ.
  void set_stage_tensor(std::vector<int> degrees);

  /// The copies of the model. Each of the `data` shares of a batch goes to `context` consecutive ones, which
  /// sum their gradients and shard their state as any others do.
  int replicas() const { return data * context; }
  /// How many of them hold each expert. If `expert` does not divide them, the last few hold no experts.
  int expert_replicas() const { return replicas() / expert; }
  /// Whether the ranks of a stage transfer to each other within a block.
  bool has_block_collectives(int stage) const { return tensor_of(stage) > 1 || context > 1 || expert > 1; }

  int ranks_per_replica() const;
  /// How many ranks work. Any others of the job are idle. `Mesh` says where each one lies.
  int ranks() const { return replicas() * ranks_per_replica(); }
  bool uses(int rank) const;
  /// Those that work, from the lowest to the highest.
  std::vector<int> working_ranks() const;

  /// How often a micro-batch passes through the stages: once for each virtual stage.
  int rounds() const { return pipeline > 1 ? virtual_stages : 1; }
  /// The model's blocks, cut into ranges that go to the stages in turn. Any but the first and last may be
  /// empty.
  std::vector<Range> chunks() const;
  /// A stage's blocks. With virtual stages they are not contiguous, so the range then gives only their
  /// number, and whether they include the model's first or last block.
  Range blocks_of(int stage) const;
  /// How many layers use activation checkpointing. A stage recomputes its first ones, as all the later ones
  /// have been freed by the time it does.
  int64_t recomputed_layers(int stage) const;
  /// Sets `stage_recompute`, or only `recompute` if that says the same.
  void recompute_by_stage(const std::vector<int>& counts);
  /// The ZeRO stage that has any effect: a single replica has nothing to shard.
  int effective_zero() const { return replicas() > 1 ? zero : 0; }
  /// The degrees of `Axis::shard` and `Axis::replicate`.
  int shard_degree() const {
    return zero > 0 && zero_group > 0 ? std::min(zero_group, replicas()) : replicas();
  }
  int replicate_degree() const { return replicas() / shard_degree(); }
  /// That of `Axis::expert_shard`. Its groups span no more replicas than a shard group, or an expert group.
  int expert_shard_degree() const;
  /// Into how many parts the master weights and moments are divided.
  int shards() const { return zero > 0 ? shard_degree() : 1; }
  int expert_shards() const { return zero > 0 ? expert_shard_degree() : 1; }
  /// The options that have an effect on some stage, and on the given one.
  ActivationMemoryOptions activation_memory() const {
    return {sequence_parallel && tensor > 1, selective_recompute};
  }
  ActivationMemoryOptions activation_memory(int stage) const {
    return {sequence_parallel && tensor_of(stage) > 1, selective_recompute};
  }
  /// A micro-batch on a stage's rank that has the largest part of everything.
  BlockShape block_shape(int stage, int64_t samples) const {
    return {.samples = samples,
            .tensor = {0, tensor_of(stage)},
            .activation_memory = activation_memory(stage),
            .context = {0, context},
            .expert = {0, expert},
            .spare_replicas = replicas() % expert};
  }

  // The rest divides a batch. Context ranks have the same samples, so `replica` is an index along
  // `Axis::data`.

  /// A replica's part of a batch's `samples`. A short batch is divided in the proportions of a whole one.
  Range samples_of(int replica, int64_t samples) const;
  int busiest_replica() const;
  int64_t largest_share(int64_t batch) const;
  /// Moves the borders between `replica_batches` up to multiples of `sample_group`.
  void align_to_sample_groups();
  /// The steps of gradient accumulation. Every data-parallel replica runs this many micro-batches, or a
  /// collective would wait for one that has finished. A batch of long packed samples may need more.
  int micro_batch_count(int64_t batch) const {
    return static_cast<int>(
        ceil_div(largest_share(batch), std::max(sample_group, micro_batch / sample_group * sample_group)));
  }
  /// The size of the largest micro-batch of a replica that has `share` samples of each batch.
  int64_t largest_micro_batch(int64_t batch, int64_t share) const {
    return split(share, {0, micro_batch_count(batch)}, sample_group).size();
  }
  int64_t largest_micro_batch(int64_t batch) const {
    return largest_micro_batch(batch, largest_share(batch));
  }
  /// The samples, out of a batch's `samples`, in each of a replica's `count` micro-batches. Some may be
  /// empty.
  std::vector<Range> micro_batches(int replica, int64_t samples, int count) const;
};

/// How many elements of each offloaded moment are on a GPU at a time: half coming, and half going.
inline constexpr int64_t offload_run = 1 << 22;

/// The layers among `blocks`, out of a model's `block_count`: all blocks but the model's first and last. Only
/// they are recomputed, as the first block keeps next to nothing, and the last goes backward at once.
inline Range layers_among(Range blocks, int block_count) { return intersect(blocks, {1, block_count - 1}); }

/// How many of those layers a fraction comes to. It is rounded so that the stages' counts add up.
int64_t recomputed_count(Range layers, double fraction);

/// The same number of layers on each stage, with the first and last blocks added at the ends.
std::vector<int> even_stage_blocks(const ModelSpec& spec, int pipeline);

/// The largest tensor-parallel degree, up to `most`, that the model allows.
int largest_tensor_degree(const ModelSpec& spec, int most);
/// If `tensor` is more than that, the reason for a message: "the model has 4 key/value heads; use 4 or
/// fewer".
std::optional<std::string> tensor_obstacle(const ModelSpec& spec, int tensor);

/// Runs of ranks for a plan's `rank_order`. Empty if `ranks` are 0, 1, 2…
std::vector<Range> runs_of(const std::vector<int>& ranks);

/// "4-7,0-3", and back. Parsing returns nothing unless the text names some ranks, and none twice.
std::string format_ranks(const std::vector<Range>& runs);
std::optional<std::vector<Range>> parse_ranks(std::string_view text);

/// "data 2 x tensor 1 x pipeline 2 (blocks 3+3), ZeRO-1, micro-batch 4". Each part comes from
/// plan_fields.cpp.
std::string to_string(const Plan& plan);

}  // namespace braid::parallel
