// A matrix product whose left rows are pointers, so that they may overlap. Its right operand is one strip.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "support/range.h"

namespace braid::kernels::cpu {

/// A row's left operand, and the place for its sums.
struct RowEnds {
  const float* left;
  float* out;
};

/// How a product's depth lies behind each left row's pointer.
struct Walk {
  int64_t runs;
  int64_t run_step;
  int64_t length;
  int64_t step;
};

template <class Multiplier>
class PointerProduct {
 public:
  static constexpr int64_t strip = int64_t{2} * Multiplier::lanes;
  /// Enough sums to hide the multiplier's latency. With AVX2, more would not fit in the registers.
  static constexpr int height = Multiplier::lanes == 16 ? 8 : 6;

  /// `ends(row)` gives a row's `RowEnds`. If `columns` fit one register, the strip's second is not written.
  /// It calls `prefetch` once for each `height` rows.
  template <bool Accumulates, class Ends, class Prefetch>
  static void multiply(int64_t rows, int64_t columns, const Ends& ends, Walk walk, const float* right,
                       Prefetch& prefetch) {
    for (int64_t first = 0; first < rows; first += height) {
      prefetch();
      if (columns > Multiplier::lanes) {
        multiply_rows<Accumulates, 2>({first, rows}, ends, walk, right);
      } else {
        multiply_rows<Accumulates, 1>({first, rows}, ends, walk, right);
      }
    }
  }

 private:
  using Vector = typename Multiplier::Vector;

  // Rows past the end repeat the last one, and are not stored.
  template <bool Accumulates, int Vectors, class Ends>
  static void multiply_rows(Range rows, const Ends& ends, Walk walk, const float* right) {
    std::array<const float*, height> left;
#pragma GCC unroll 8
    for (int i = 0; i < height; ++i) {
      left[i] = ends(std::min(rows.begin + i, rows.end - 1)).left;
    }
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): a template argument loses a vector's attributes.
    Vector sums[height][Vectors] = {};
    for (int64_t run = 0; run < walk.runs; ++run) {
      int64_t at = run * walk.run_step;
#pragma GCC unroll 2
      for (int64_t k = 0; k < walk.length; ++k, at += walk.step, right += strip) {
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) {
#pragma GCC unroll 2
          for (int j = 0; j < Vectors; ++j) {
            Multiplier::add(&sums[i][j], left[i] + at, reinterpret_cast<const Vector*>(right) + j);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < height; ++i) {
      if (i >= rows.size()) {
        break;
      }
      Vector* out = reinterpret_cast<Vector*>(ends(rows.begin + i).out);
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) {
        out[j] = Accumulates ? out[j] + sums[i][j] : sums[i][j];
      }
    }
  }
};

}  // namespace braid::kernels::cpu
