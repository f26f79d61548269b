#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace braid {

/// What fp16 training multiplies the loss by, so that small gradients do not vanish.
struct LossScale {
  double value = 1;
  int64_t clean_steps = 0;  ///< Since it last changed.

  bool operator==(const LossScale&) const = default;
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

}  // namespace braid
