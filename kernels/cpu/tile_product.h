// A matrix product for operands that already sit in the cache, where a library call would cost more
// than the arithmetic.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace braid::cpu {

/// Every extent of a tile product but its depth is a multiple of this.
inline constexpr int64_t tile = 32;

/// A view of fp32 elements.
struct Matrix {
  float* data = nullptr;
  int64_t row_step = 0;
  int64_t column_step = 1;

  float* row(int64_t index) const { return data + index * row_step; }
  Matrix from_row(int64_t index) const { return {row(index), row_step, column_step}; }
  Matrix from_column(int64_t index) const { return {data + index * column_step, row_step, column_step}; }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

struct Extent {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

/// A square of four rows.
inline void transpose_four(Matrix to, Matrix from) {
  // NOLINTNEXTLINE(modernize-use-using)
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const auto row = [&](int i) -> Four { return *reinterpret_cast<const Four*>(from.row(i)); };
  const Four a = __builtin_shufflevector(row(0), row(1), 0, 4, 1, 5);
  const Four b = __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5);
  const Four c = __builtin_shufflevector(row(0), row(1), 2, 6, 3, 7);
  const Four d = __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7);
  *reinterpret_cast<Four*>(to.row(0)) = __builtin_shufflevector(a, b, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(to.row(1)) = __builtin_shufflevector(a, b, 2, 3, 6, 7);
  *reinterpret_cast<Four*>(to.row(2)) = __builtin_shufflevector(c, d, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(to.row(3)) = __builtin_shufflevector(c, d, 2, 3, 6, 7);
}

/// c = a × b, or c += a × b. Only `a` may be a transposed view.
template <int Lanes, bool Accumulate>
void tile_product(Matrix c, Matrix a, Matrix b, Extent extent) {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent vector size from an alias, and from `auto`.
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float)), aligned(4), may_alias));
  // The sums take half the registers, and keep two multiply-add units busy through four cycles of latency.
  constexpr int height = Lanes == 16 ? 8 : 4;
  for (int64_t column = 0; column < extent.columns; column += int64_t{2} * Lanes) {
    for (int64_t row = 0; row < extent.rows; row += height) {
      Vector sums[height][2] = {};  // NOLINT(modernize-avoid-c-arrays): a template argument loses attributes.
      const float* left = a.row(row);
      const float* right = b.data + column;
#pragma GCC unroll 2
      for (int64_t k = 0; k < extent.depth; ++k, left += a.column_step, right += b.row_step) {
        const Vector* pair = reinterpret_cast<const Vector*>(right);
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) {
          sums[i][0] += left[i * a.row_step] * pair[0];
          sums[i][1] += left[i * a.row_step] * pair[1];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
        Vector* out = reinterpret_cast<Vector*>(c.row(row + i) + column);
        out[0] = Accumulate ? out[0] + sums[i][0] : sums[i][0];
        out[1] = Accumulate ? out[1] + sums[i][1] : sums[i][1];
      }
    }
  }
}

}  // namespace braid::cpu
