// A matrix product whose left rows are pointers, so that they may overlap. Its right operand is one strip.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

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
struct PointerProduct {
  using Vector = typename Multiplier::Vector;

  static constexpr int64_t strip = int64_t{2} * Multiplier::lanes;
  /// Enough sums to hide the multiplier's latency. With AVX2, more would not fit in the registers.
  static constexpr int height = Multiplier::lanes == 16 ? 8 : 6;

  struct Rows {
    std::array<RowEnds, height> ends;
    int64_t count;
  };

  /// Rows past the end repeat the last one, and are not stored.
  template <class Ends>
  static Rows rows_from(int64_t first, int64_t rows, const Ends& ends) {
    Rows some{{}, std::min<int64_t>(height, rows - first)};
    for (int i = 0; i < height; ++i) {
      some.ends[i] = ends(std::min(first + i, rows - 1));
    }
    return some;
  }

  template <bool Accumulates, class Ends>
  static void multiply(int64_t rows, const Ends& ends, Walk walk, const float* right) {
    for (int64_t first = 0; first < rows; first += height) {
      multiply_rows<Accumulates>(rows_from(first, rows, ends), walk, right, 0);
    }
  }

  template <bool Accumulates>
  static void multiply_rows(const Rows& some, Walk walk, const float* right, int64_t out_offset) {
    Vector sums[height][2] = {};  // NOLINT(modernize-avoid-c-arrays): a template argument loses attributes.
    for (int64_t run = 0; run < walk.runs; ++run) {
      int64_t at = run * walk.run_step;
#pragma GCC unroll 2
      for (int64_t k = 0; k < walk.length; ++k, at += walk.step, right += strip) {
        const Vector* pair = reinterpret_cast<const Vector*>(right);
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) {
          Multiplier::add(&sums[i][0], some.ends[i].left + at, &pair[0]);
          Multiplier::add(&sums[i][1], some.ends[i].left + at, &pair[1]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < height; ++i) {
      if (i >= some.count) {
        break;
      }
      Vector* out = reinterpret_cast<Vector*>(some.ends[i].out + out_offset);
      out[0] = Accumulates ? out[0] + sums[i][0] : sums[i][0];
      out[1] = Accumulates ? out[1] + sums[i][1] : sums[i][1];
    }
  }
};

}  // namespace braid::kernels::cpu
