// A matrix product of any size, in blocks that suit the caches.
//
// A block of the right operand is packed into strips, and stays in the second-level cache. A few rows of the
// left one meet each strip in turn while their sums stay in registers.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "kernels/cpu/multipliers.h"
#include "kernels/cpu/packing.h"

namespace braid::kernels::cpu {

template <class Multiplier>
class PackedProduct {
 public:
  using Element = typename Multiplier::Element;
  using Operand = MatrixOf<Element>;

  // The sums take three quarters of the registers.
  static constexpr int height = 6;
  static constexpr int vectors = Multiplier::lanes == 16 ? 4 : 2;
  static constexpr int width = vectors * Multiplier::lanes;
  // These count words. The strips take half the second-level cache of the processors in question.
  static constexpr int64_t strip_words = Multiplier::lanes == 16 ? 128 * 1024 : 64 * 1024;
  static constexpr int64_t panel_words = Multiplier::lanes == 16 ? 256 * 1024 : 144 * 1024;
  static constexpr int64_t workspace_floats = strip_words + panel_words;

  explicit PackedProduct(float* workspace) : strips_(workspace), panels_(workspace + strip_words) {}

  /// c = a × b + bias, or with `accumulates`, c += that. `bias` may be null. The rows of `c` are contiguous,
  /// and the rows or the columns of each operand. An element's sum does not depend on where in `c` it lies.
  void run(Matrix c, Operand a, Operand b, Extent extent, const Element* bias, bool accumulates) const {
    in_blocks(c, a, b, extent, even_part(extent.depth, most_depth, 16), {bias, accumulates});
  }

  /// The same for a narrow `c`, which is rounded once. The rows of `a` are contiguous.
  void run_narrow(Operand c, Operand a, Operand b, Extent extent, const Element* bias,
                  bool accumulates) const {
    if (extent.depth <= most_narrow_depth) {
      return in_blocks(c, a, b, extent, extent.depth, {bias, accumulates});
    }
    // The sums of a deeper product wait where no left operand has to be packed.
    const int64_t columns_at_once = even_part(extent.columns, int64_t{6} * width, width);
    const int64_t rows_at_once =
        even_part(extent.rows, panel_words / columns_at_once / height * height, height);
    const Matrix sums{panels_, columns_at_once};
    for (int64_t row = 0; row < extent.rows; row += rows_at_once) {
      for (int64_t column = 0; column < extent.columns; column += columns_at_once) {
        const Extent part{std::min(rows_at_once, extent.rows - row),
                          std::min(columns_at_once, extent.columns - column), extent.depth};
        run(sums, a.from_row(row), b.from_column(column), part, bias != nullptr ? bias + column : nullptr,
            false);
        for (int64_t i = 0; i < part.rows; ++i) {
          const float* in = sums.row(i);
          Element* out = c.row(row + i) + column;
#pragma omp simd
          for (int64_t j = 0; j < part.columns; ++j) {
            out[j] = accumulates ? out[j] + in[j] : in[j];
          }
        }
      }
    }
  }

 private:
  using Vector = typename Multiplier::Vector;
  static constexpr int lanes = Multiplier::lanes;
  static constexpr int per_word = Multiplier::per_word;
  static constexpr int64_t most_depth = int64_t{256} * per_word;
  static constexpr int64_t most_narrow_depth = 1536;

  // With narrower registers, the loop has no load to spare.
  static constexpr bool fetches_throughout = lanes == 16;

  struct Ending {
    const Element* bias;
    bool accumulates;

    Ending from_column(int64_t column) const {
      return {bias != nullptr ? bias + column : nullptr, accumulates};
    }
  };

  static int64_t even_part(int64_t size, int64_t most, int64_t granule) {
    return std::min(most, round_up(ceil_div(size, std::max<int64_t>(1, ceil_div(size, most))), granule));
  }

  template <class Out>
  void in_blocks(MatrixOf<Out> c, Operand a, Operand b, Extent extent, int64_t depth_at_once,
                 Ending ending) const {
    const int64_t words = ceil_div(depth_at_once, per_word);
    const int64_t rows_at_once = a.column_step == 1
                                     ? extent.rows
                                     : even_part(extent.rows, panel_words / words / height * height, height);
    const int64_t columns_at_once = even_part(extent.columns, strip_words / words / width * width, width);
    for (int64_t row = 0; row < extent.rows; row += rows_at_once) {
      const int64_t rows = std::min(rows_at_once, extent.rows - row);
      for (int64_t k = 0; k < extent.depth; k += depth_at_once) {
        const int64_t depth = std::min(depth_at_once, extent.depth - k);
        const Operand left = a.from_row(row).from_column(k);
        if (a.column_step != 1) {
          pack<lanes>(Packer<height, Element>(left.transposed(), depth), panels_, rows);
        }
        for (int64_t column = 0; column < extent.columns; column += columns_at_once) {
          const int64_t columns = std::min(columns_at_once, extent.columns - column);
          pack<lanes>(Packer<width, Element>(b.from_row(k).from_column(column), depth), strips_, columns);
          multiply_block(c.from_row(row).from_column(column), left, {rows, columns, depth},
                         k == 0 ? ending.from_column(column) : Ending{nullptr, true});
        }
      }
    }
  }

  template <class Out>
  void multiply_block(MatrixOf<Out> c, Operand a, Extent extent, Ending ending) const {
    const int64_t words = ceil_div(extent.depth, per_word);
    for (int64_t row = 0; row < extent.rows; row += height) {
      const int64_t rows = std::min<int64_t>(height, extent.rows - row);
      for (int64_t column = 0; column < extent.columns; column += width) {
        const Extent part{rows, std::min<int64_t>(width, extent.columns - column), extent.depth};
        const MatrixOf<Out> out = c.from_row(row).from_column(column);
        const float* strip = strips_ + column * words;
        // Each strip's turn fetches a part of the next rows.
        const int64_t turn = column / width;
        if (a.column_step != 1) {
          const Operand panel{reinterpret_cast<Element*>(panels_ + row * words), per_word};
          const Element* next = panel.row(height * words);
          multiply<height>(out, panel, strip, part, ending.from_column(column), {next, next});
        } else {
          const Operand next = a.from_row(row + height);
          if constexpr (!fetches_throughout) {
            for (int i = 0; i < height; ++i) {
              __builtin_prefetch(next.row(i) + column);
            }
          }
          multiply<1>(out, a.from_row(row), strip, part, ending.from_column(column),
                      {next.row(2 * turn % height), next.row(2 * turn % height + 1)});
        }
      }
    }
  }

  // NOLINTBEGIN(modernize-avoid-c-arrays): a template argument loses a vector's attributes.
  // A left row's words are `Step` apart. The last strip may need fewer registers.
  template <int Step, int Vectors = vectors, class Out>
  static void multiply(MatrixOf<Out> c, Operand a, const float* strip, Extent extent, Ending ending,
                       std::array<const Element*, 2> ahead) {
    if constexpr (Vectors > 1) {
      if (extent.columns <= int64_t{Vectors - 1} * lanes) {
        return multiply<Step, Vectors - 1>(c, a, strip, extent, ending, ahead);
      }
    }
    // Rows past the end repeat the last one.
    const Element* left[height];
#pragma GCC unroll 8
    for (int i = 0; i < height; ++i) {
      const int64_t row = std::min<int64_t>(i, extent.rows - 1);
      left[i] = Step == 1 ? a.row(row) : a.data + i * per_word;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors * lanes; j += 64 / sizeof(Out)) {
        __builtin_prefetch(c.row(row) + j);
      }
    }
    Vector sums[height][Vectors] = {};
    const auto add = [&](int64_t word, const auto& left_word) {
      const Vector* right = reinterpret_cast<const Vector*>(strip + word * width);
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          Multiplier::add(&sums[i][j], left_word(i), &right[j]);
        }
      }
    };
    const int64_t words = extent.depth / per_word;
#pragma GCC unroll 2
    for (int64_t word = 0; word < words; ++word) {
      if constexpr (fetches_throughout) {
        for (const Element* row : ahead) {
          __builtin_prefetch(row + word * Step * per_word, 0, 2);
        }
      }
      add(word, [&](int i) { return left[i] + word * Step * per_word; });
    }
    if (extent.depth % per_word != 0) {
      // What follows the last element is not the operand's.
      Element last[height][per_word] = {};
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
        std::memcpy(last[i], left[i] + words * Step * per_word, sizeof(Element));
      }
      add(words, [&](int i) { return last[i]; });
    }
    store(c, sums, extent, ending);
  }

  template <int Vectors, class Out>
  static void store(MatrixOf<Out> c, const Vector (*sums)[Vectors], Extent extent, Ending ending) {
    if (extent.rows == height && extent.columns == int64_t{Vectors} * lanes) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        Vector bias = {};
        if (ending.bias != nullptr) {
          Multiplier::widen(&bias, ending.bias + j * lanes);
        }
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) {
          const Vector sum = sums[i][j] + bias;
          if constexpr (std::is_same_v<Out, float>) {
            Vector* out = reinterpret_cast<Vector*>(c.row(i)) + j;
            *out = ending.accumulates ? *out + sum : sum;
          } else {
            Vector total = {};
            if (ending.accumulates) {
              Multiplier::widen(&total, c.row(i) + j * lanes);
            }
            total += sum;
            Multiplier::narrow(c.row(i) + j * lanes, &total);
          }
        }
      }
      return;
    }
    float edge[height][Vectors * lanes];
#pragma GCC unroll 8
    for (int i = 0; i < height; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        reinterpret_cast<Vector*>(edge[i])[j] = sums[i][j];
      }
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

}  // namespace braid::kernels::cpu
