// A matrix product for operands that already sit in the cache, where a library call would cost more
// than the arithmetic.
#pragma once

#include "kernels/cpu/matrix.h"
#include "kernels/cpu/multipliers.h"

namespace braid::kernels::cpu {

/// Every extent of a tile product but its depth is a multiple of this.
inline constexpr int64_t tile = 32;

/// c = factor × a × b, or c += a × b. The operands are in words, and only `a` may be a transposed view.
template <class Multiplier, bool Accumulate>
void tile_product(Matrix c, Matrix a, Matrix b, Extent extent, float factor) {
  using Vector = typename Multiplier::Vector;
  // The sums take half the registers, and keep two multiply-add units busy through four cycles of latency.
  constexpr int height = Multiplier::lanes == 16 ? 8 : 4;
  for (int64_t column = 0; column < extent.columns; column += int64_t{2} * Multiplier::lanes) {
    for (int64_t row = 0; row < extent.rows; row += height) {
      Vector sums[height][2] = {};  // NOLINT(modernize-avoid-c-arrays): a template argument loses attributes.
      const float* left = a.row(row);
      const float* right = b.data + column;
#pragma GCC unroll 2
      for (int64_t k = 0; k < extent.depth; ++k, left += a.column_step, right += b.row_step) {
        const Vector* pair = reinterpret_cast<const Vector*>(right);
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) {
          Multiplier::add(&sums[i][0], left + i * a.row_step, &pair[0]);
          Multiplier::add(&sums[i][1], left + i * a.row_step, &pair[1]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
        Vector* out = reinterpret_cast<Vector*>(c.row(row + i) + column);
        out[0] = Accumulate ? out[0] + sums[i][0] : factor * sums[i][0];
        out[1] = Accumulate ? out[1] + sums[i][1] : factor * sums[i][1];
      }
    }
  }
}

/// `from` in words whose elements are neighbours in a row, as a left operand needs. Floats are that already.
/// Pairs are made in `spare`. Here and below, the columns are whole tiles.
template <class Multiplier>
Matrix words_along_rows(Matrix from, int64_t rows, int64_t columns, float* spare) {
  if constexpr (Multiplier::per_word == 1) {
    return from;
  } else {
    using Vector = typename Multiplier::Vector;
    const Matrix words{spare, columns / 2};
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; column += Multiplier::lanes) {
        Multiplier::narrow(reinterpret_cast<Bf16*>(words.row(row)) + column,
                           reinterpret_cast<const Vector*>(from.row(row) + column));
      }
    }
    return words;
  }
}

/// `from` in words whose elements are neighbours in a column, as a right operand or a transposed one needs.
template <class Multiplier>
Matrix words_along_columns(Matrix from, int64_t rows, int64_t columns, float* spare) {
  if constexpr (Multiplier::per_word == 1) {
    return from;
  } else {
    using Vector = typename Multiplier::Vector;
    const Matrix words{spare, columns};
    for (int64_t row = 0; row < rows; row += 2) {
      for (int64_t column = 0; column < columns; column += Multiplier::lanes) {
        Multiplier::join(reinterpret_cast<Vector*>(words.row(row / 2) + column),
                         reinterpret_cast<const Vector*>(from.row(row) + column),
                         reinterpret_cast<const Vector*>(from.row(row + 1) + column));
      }
    }
    return words;
  }
}

}  // namespace braid::kernels::cpu
