// Dropout masks that do not depend on the parallel plan.
#pragma once

#include <cstdint>

#include "support/random.h"

namespace braid::kernels {

/// Which elements dropout keeps. The mask is a function of global coordinates, so that no split of the
/// batch or of the heads changes it, and backward draws it again instead of storing it.
struct DropoutMask {
  double rate = 0;
  RandomKey key;               ///< Of the seed, the step and the site.
  int64_t first_sample = 0;    ///< Where the tensor starts in the global batch.
  int64_t first_head = 0;      ///< Where it starts among the model's heads.
  int64_t first_column = 0;    ///< Where it starts in a row that tensor ranks divide.
  int64_t first_position = 0;  ///< Where it starts in a sequence that they divide.

  /// For a packed row, each token's sample and position, in pairs, in the device's memory. `first_position`
  /// then counts in that row, and so does `sample_stride` if a part of it is viewed as samples.
  const int32_t* origins = nullptr;
  int64_t origin_count = 0;
  int64_t sample_stride = 0;

  /// One row of the mask: the factor for each column, which is 0 or 1 / (1 - rate).
  template <class Real>
  struct Row {
    RandomKey key;
    uint32_t threshold;
    Real scale;
    uint32_t first_column;
    constexpr Real operator[](int64_t column) const {
      return key.word(first_column + static_cast<uint32_t>(column)) >= threshold ? scale : Real{0};
    }
  };

  /// All three count from the tensor's own start.
  template <class Real>
  constexpr Row<Real> row(int64_t sample, int64_t head, int64_t position) const {
    position += first_position;
    if (origins != nullptr) {
      // Sequence parallelism pads the row, with tokens whose mask does not matter.
      const int64_t token = sample * sample_stride + position;
      const int32_t* origin = origins + 2 * (token < origin_count ? token : 0);
      sample = origin[0];
      position = origin[1];
    } else {
      sample += first_sample;
    }
    return {key.with(sample).with(first_head + head).with(position),
            static_cast<uint32_t>(rate * 4294967296.0), static_cast<Real>(1 / (1 - rate)),
            static_cast<uint32_t>(first_column)};
  }
};

}  // namespace braid::kernels
