// A matrix product for operands that already sit in the cache, where a library call would cost more
// than the arithmetic.
#pragma once

#include "kernels/cpu/matrix.h"
#include "kernels/cpu/multipliers.h"
#include "support/range.h"

namespace braid::kernels::cpu {

/// Every extent of a tile product but its depth is a multiple of this.
inline constexpr int64_t tile = 32;

namespace detail {

// The sums of `Height` rows and `Vectors` registers of columns.
template <class Multiplier, bool Accumulate, int Height, int Vectors>
void multiply_in_registers(Matrix c, Matrix a, Matrix b, int64_t depth) {
  using Vector = typename Multiplier::Vector;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a template argument loses attributes.
  Vector sums[Height][Vectors] = {};
  const float* left = a.data;
  const float* right = b.data;
#pragma GCC unroll 1
  for (int64_t k = 0; k < depth; k += 2) {
#pragma GCC unroll 2
    for (int step = 0; step < 2; ++step, left += a.column_step, right += b.row_step) {
#pragma GCC unroll 8
      for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          Multiplier::add(&sums[i][j], left + i * a.row_step, reinterpret_cast<const Vector*>(right) + j);
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i) {
    Vector* out = reinterpret_cast<Vector*>(c.row(i));
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      out[j] = Accumulate ? out[j] + sums[i][j] : sums[i][j];
    }
  }
}

}  // namespace detail

/// c = a × b, or c += a × b. The operands are in words, the depth is even, and only `a` may be a transposed
/// view.
template <class Multiplier, bool Accumulate>
void tile_product(Matrix c, Matrix a, Matrix b, Extent extent) {
  constexpr int lanes = Multiplier::lanes;
  const auto multiply = [&]<int Height, int Vectors>(int64_t column, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; row += Height) {
      detail::multiply_in_registers<Multiplier, Accumulate, Height, Vectors>(
          c.from_row(row).from_column(column), a.from_row(row), b.from_column(column), extent.depth);
    }
  };
  int64_t column = 0;
  if constexpr (lanes == 16) {
    // The squarer the sums, the fewer loads each product takes. Rows of six leave none, four or eight over.
    const int64_t by_sixes = extent.rows / 12 * 12;
    for (; column + int64_t{4} * lanes <= extent.columns; column += int64_t{4} * lanes) {
      multiply.template operator()<6, 4>(column, {0, by_sixes});
      multiply.template operator()<4, 4>(column, {by_sixes, extent.rows});
    }
  }
  // These sums take half the registers, and keep two multiply-add units busy through four cycles of latency.
  for (; column < extent.columns; column += int64_t{2} * lanes) {
    multiply.template operator()<lanes == 16 ? 8 : 4, 2>(column, {0, extent.rows});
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
      for (int64_t column = 0; column < columns; column += tile) {
        Multiplier::narrow_two(reinterpret_cast<Vector*>(words.row(row) + column / 2),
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

/// The same for `from` in words along its rows.
template <class Multiplier>
Matrix regrouped_along_columns(Matrix from, int64_t rows, int64_t columns, float* spare) {
  if constexpr (Multiplier::per_word == 1) {
    return from;
  } else {
    using Half = uint16_t __attribute__((may_alias));
    using Word = uint32_t __attribute__((may_alias));
    const Matrix words{spare, columns};
    for (int64_t row = 0; row < rows; row += 2) {
      const auto* first = reinterpret_cast<const Half*>(from.row(row));
      const auto* second = reinterpret_cast<const Half*>(from.row(row + 1));
      auto* out = reinterpret_cast<Word*>(words.row(row / 2));
      for (int64_t start = 0; start < columns; start += tile) {
#pragma omp simd
        for (int i = 0; i < tile; ++i) {
          out[start + i] = first[start + i] | uint32_t{second[start + i]} << 16U;
        }
      }
    }
    return words;
  }
}

}  // namespace braid::kernels::cpu
