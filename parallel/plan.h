#pragma once

#include <optional>
#include <string>
#include <vector>

#include "parallel/spec.h"

namespace braid {

/// Where a rank sits along each of a plan's three axes.
struct Place {
  int stage = 0;
  int replica = 0;
  int tensor = 0;
};

/// How a step's work is divided. Its fields are the keys of a job's [parallel] table.
struct Plan {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
  int zero = 0;
  int64_t micro_batch = 1;        ///< An upper bound on the samples in a micro-batch.
  double recompute = 0;           ///< The fraction of blocks that run forward again for backward.
  std::vector<int> stage_blocks;  ///< How many blocks each pipeline stage has.

  bool operator==(const Plan&) const = default;

  /// Ranks are packed by tensor, then data, then pipeline.
  int ranks() const { return data * tensor * pipeline; }
  Place place_of(int rank) const { return {rank / tensor / data, rank / tensor % data, rank % tensor}; }
  int rank_at(Place place) const { return (place.stage * data + place.replica) * tensor + place.tensor; }

  /// The ranks that differ from `place` only along one axis.
  std::vector<int> tensor_group(Place place) const;
  std::vector<int> data_group(Place place) const;
  std::vector<int> stage_group(Place place, const std::vector<int>& stages) const;

  Range blocks_of(int stage) const;
  /// Recomputed blocks are spread evenly, so that each stage has its share.
  bool recomputes(int block) const;
  /// The ZeRO stage that has any effect: a single replica has nothing to shard.
  int effective_zero() const { return data > 1 ? zero : 0; }

  /// Every replica runs this many micro-batches, or a collective would wait for one that has finished.
  int micro_batch_count(int64_t batch) const;
  /// How many of them show a step's peak of memory: once the pipeline is full, the rest only repeat it.
  int micro_batches_to_peak(int64_t batch) const { return std::min(micro_batch_count(batch), pipeline + 2); }
  /// The size of the largest micro-batch.
  int64_t largest_micro_batch(int64_t batch) const {
    return ceil_div(ceil_div(batch, data), micro_batch_count(batch));
  }
  /// The samples, out of a batch's `samples`, in each of a replica's `count` micro-batches. Some may be
  /// empty.
  std::vector<Range> micro_batches(int replica, int64_t samples, int count) const;
};

/// The only schedule so far: after a warm-up, each stage alternates one forward and one backward.
inline constexpr const char* schedule_name = "1f1b";

/// The same number of layers on each stage, with the first and last blocks added at the ends.
std::vector<int> even_stage_blocks(const ModelSpec& spec, int pipeline);

/// Why the model cannot be split so many ways, if it cannot: "the model has 4 key/value heads; use 4 or
/// fewer".
std::optional<std::string> tensor_obstacle(const ModelSpec& spec, int tensor);

/// "data 2 x tensor 1 x pipeline 2 (blocks 3+3), ZeRO-1, micro-batch 4"
std::string to_string(const Plan& plan);

}  // namespace braid
