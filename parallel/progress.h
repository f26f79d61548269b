// The counters that a checkpoint holds beside the tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace braid::parallel {

/// What fp16 training multiplies the loss by, so that small gradients do not vanish.
struct LossScale {
  double value = 1;
  int64_t clean_steps = 0;  ///< Since it last changed.

  bool operator==(const LossScale&) const = default;
};

/// A summary of the training loss so far, from which a divergence shows.
struct LossTrend {
  int64_t steps = 0;  ///< That it covers.
  double first = 0;
  double mean = 0;  ///< A moving mean, and the moving mean of the distance from it.
  double noise = 0;
  double lowest = 0;  ///< Of the mean, and the noise at that time.
  double noise_at_lowest = 0;
  int64_t last_good_step = 0;    ///< The last whose loss was near the lowest.
  int64_t high_steps = 0;        ///< The latest in a row whose loss was far above it.
  int64_t steps_to_recover = 0;  ///< The good steps that it still takes to end a divergence.
};

/// How far training has come.
struct Progress {
  int64_t step = 0;
  int64_t updates = 0;                 ///< Optimizer steps applied, which Adam's bias correction counts.
  std::vector<int64_t> cursors = {0};  ///< Samples taken so far from each data source, over all epochs.
  uint64_t seed = 0;
  std::optional<LossScale> loss_scale;  ///< Empty until a step has run in fp16.

  bool operator==(const Progress&) const = default;
};

}  // namespace braid::parallel
