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
    return {key.with(first_sample + sample).with(first_head + head).with(first_position + position),
            static_cast<uint32_t>(rate * 4294967296.0), static_cast<Real>(1 / (1 - rate)),
            static_cast<uint32_t>(first_column)};
  }
};

}  // namespace braid::kernels
