// An fp32 matrix product of any size, in blocks that suit the caches.
//
// A block of the right operand is packed into strips, and stays in the second-level cache. A few rows of the
// left one stay in the first, and meet each strip in turn while their sums stay in registers.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu/tile_product.h"
#include "support/range.h"

namespace braid::cpu {

template <int Lanes>
class PackedProduct {
 public:
  static constexpr int height = 6;  // With two vectors in a row, the sums take twelve of sixteen registers.
  static constexpr int width = 2 * Lanes;
  static constexpr int64_t most_depth = 256;
  static constexpr int64_t most_columns = 256;
  static constexpr int64_t most_rows = 576;  // Of a left operand that has to be packed.
  static constexpr int64_t workspace_floats = most_depth * (most_columns + most_rows);

  explicit PackedProduct(float* workspace)
      : strips_(workspace), panels_(workspace + most_depth * most_columns) {}

  /// c = a × b + bias, or with `accumulates`, c += that. `bias` may be null. The rows of `c` are contiguous,
  /// and the rows or the columns of each operand. An element's sum does not depend on where in `c` it lies.
  void run(Matrix c, Matrix a, Matrix b, Extent extent, const float* bias, bool accumulates) const {
    const int64_t rows_at_once = a.column_step == 1 ? extent.rows : even_part(extent.rows, most_rows, height);
    const int64_t depth_at_once = even_part(extent.depth, most_depth, 8);
    const int64_t columns_at_once = even_part(extent.columns, most_columns, width);
    for (int64_t row = 0; row < extent.rows; row += rows_at_once) {
      const int64_t rows = std::min(rows_at_once, extent.rows - row);
      for (int64_t k = 0; k < extent.depth; k += depth_at_once) {
        const int64_t depth = std::min(depth_at_once, extent.depth - k);
        const Matrix left = a.from_row(row).from_column(k);
        if (a.column_step != 1) pack<height>(panels_, left.transposed(), depth, rows);
        for (int64_t column = 0; column < extent.columns; column += columns_at_once) {
          const int64_t columns = std::min(columns_at_once, extent.columns - column);
          pack<width>(strips_, b.from_row(k).from_column(column), depth, columns);
          const Ending ending{bias != nullptr && k == 0 ? bias + column : nullptr, accumulates || k > 0};
          multiply_block(c.from_row(row).from_column(column), left, {rows, columns, depth}, ending);
        }
      }
    }
  }

 private:
  // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent vector size from an alias.
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float)), aligned(4), may_alias));

  struct Ending {
    const float* bias;
    bool accumulates;
  };

  static int64_t even_part(int64_t size, int64_t most, int64_t granule) {
    return std::min(most, round_up(ceil_div(size, std::max<int64_t>(1, ceil_div(size, most))), granule));
  }

  // Into strips of `Width` columns, each row by row. The last is padded with zeros.
  template <int Width>
  static void pack(float* to, Matrix from, int64_t depth, int64_t columns) {
    const int64_t whole = columns / Width * Width;
    if (from.column_step == 1) {
      constexpr int64_t together = 8;
      for (int64_t first = 0; first < depth; first += together) {
        const int64_t end = std::min(depth, first + together);
        for (int64_t column = 0; column < whole; column += Width) {
          for (int64_t k = first; k < end; ++k) {
            __builtin_prefetch(from.row(k + together) + column);
            std::memcpy(to + column * depth + k * Width, from.row(k) + column, Width * sizeof(float));
          }
        }
      }
    } else {
      for (int64_t column = 0; column < whole; column += Width) {
        transpose<Width>(to + column * depth, from.from_column(column).transposed(), depth);
      }
    }
    for (int64_t k = 0; whole < columns && k < depth; ++k) {
      for (int64_t i = 0; i < Width; ++i) {
        to[whole * depth + k * Width + i] = whole + i < columns ? *from.from_column(whole + i).row(k) : 0;
      }
    }
  }

  template <int Width>
  static void transpose(float* to, Matrix from, int64_t depth) {
    int64_t k = 0;
    if constexpr (Width % 4 == 0) {
      for (; k + 4 <= depth; k += 4) {
        for (int i = 0; i < Width; i += 4) {
          transpose_four({to + k * Width + i, Width}, from.from_row(i).from_column(k));
        }
      }
    }
    for (; k < depth; ++k) {
      for (int i = 0; i < Width; ++i) to[k * Width + i] = from.row(i)[k];
    }
  }

  void multiply_block(Matrix c, Matrix a, Extent extent, Ending ending) const {
    for (int64_t row = 0; row < extent.rows; row += height) {
      const int64_t rows = std::min<int64_t>(height, extent.rows - row);
      const bool is_packed = a.column_step != 1;
      for (int64_t column = 0; column < extent.columns; column += width) {
        const Extent part{rows, std::min<int64_t>(width, extent.columns - column), extent.depth};
        const Matrix out = c.from_row(row).from_column(column);
        const Ending own{ending.bias != nullptr ? ending.bias + column : nullptr, ending.accumulates};
        const float* strip = strips_ + column * extent.depth;
        if (is_packed) {
          multiply<height>(out, {panels_ + row * extent.depth, 1, height}, strip, part, own);
        } else {
          // Each strip's turn fetches a line of each of the next rows.
          for (int i = 0; i < height; ++i) __builtin_prefetch(a.row(row + height + i) + column);
          multiply<1>(out, a.from_row(row), strip, part, own);
        }
      }
    }
  }

  // NOLINTBEGIN(modernize-avoid-c-arrays): a template argument loses a vector's attributes.
  template <int Step>
  static void multiply(Matrix c, Matrix a, const float* strip, Extent extent, Ending ending) {
    // Rows past the end repeat the last one.
    const float* left[height];
#pragma GCC unroll 6
    for (int i = 0; i < height; ++i) {
      const int64_t row = std::min<int64_t>(i, extent.rows - 1);
      left[i] = Step == 1 ? a.row(row) : a.data + i;
      __builtin_prefetch(c.row(row));
      __builtin_prefetch(c.row(row) + width - 1);
    }
    Vector sums[height][2] = {};
#pragma GCC unroll 4
    for (int64_t k = 0; k < extent.depth; ++k) {
      const Vector* pair = reinterpret_cast<const Vector*>(strip + k * width);
#pragma GCC unroll 6
      for (int i = 0; i < height; ++i) {
        sums[i][0] += left[i][k * Step] * pair[0];
        sums[i][1] += left[i][k * Step] * pair[1];
      }
    }
    if (extent.rows == height && extent.columns == width) {
#pragma GCC unroll 6
      for (int i = 0; i < height; ++i) {
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          Vector* out = reinterpret_cast<Vector*>(c.row(i)) + half;
          Vector sum = sums[i][half];
          if (ending.bias != nullptr) sum += reinterpret_cast<const Vector*>(ending.bias)[half];
          *out = ending.accumulates ? *out + sum : sum;
        }
      }
      return;
    }
    float edge[height][width];
#pragma GCC unroll 6
    for (int i = 0; i < height; ++i) {
      reinterpret_cast<Vector*>(edge[i])[0] = sums[i][0];
      reinterpret_cast<Vector*>(edge[i])[1] = sums[i][1];
    }
    for (int64_t i = 0; i < extent.rows; ++i) {
      for (int64_t j = 0; j < extent.columns; ++j) {
        const float sum = ending.bias != nullptr ? edge[i][j] + ending.bias[j] : edge[i][j];
        c.row(i)[j] = ending.accumulates ? c.row(i)[j] + sum : sum;
      }
    }
  }

  // NOLINTEND(modernize-avoid-c-arrays)

  float* strips_;
  float* panels_;
};

}  // namespace braid::cpu
