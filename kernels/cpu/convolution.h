// A direct convolution of one image at a time, from a multiplier's words to fp32 sums.
//
// The image is padded and turned channels-last in a space that stays in the cache. Each row of a filter then
// meets one contiguous run, at any stride, and all three passes are matrix products whose left rows are
// pointers into that space.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/cpu/matrix.h"
#include "support/range.h"

namespace braid::cpu {

struct ConvolutionShape {
  int64_t inputs;
  int64_t outputs;
  int64_t height;
  int64_t width;
  int64_t size;
  int64_t stride;
  int64_t strip;  ///< The columns that a product works on at a time: two registers' worth.

  int64_t padding() const { return size / 2; }
  int64_t made(int64_t side) const { return (side + 2 * padding() - size) / stride + 1; }
  int64_t pixels() const { return made(height) * made(width); }
  /// The floats under one row of a filter, and in one row of the padded image.
  int64_t run() const { return size * inputs; }
  int64_t line() const { return (width + 2 * padding()) * inputs; }
  /// A strip may reach past the image's end.
  int64_t image_floats() const { return (height + 2 * padding()) * line() + strip; }
  int64_t workspace_floats() const { return image_floats() + pixels() * round_up(outputs, strip); }
};

/// Filters, and the sums of their gradient, are in strips of outputs: [strips, size, size, inputs, strip].
/// For the input's gradient they are in strips of a run: [size, strips, outputs, strip].
template <class Multiplier>
class DirectConvolution {
 public:
  DirectConvolution(ConvolutionShape shape, float* workspace)
      : shape_(shape), image_(workspace), rows_(workspace + shape.image_floats()) {}

  void forward(float* y, float* x, const float* filters) const {
    load_image(x);
    const int64_t pixels = shape_.pixels();
    for (int64_t first = 0; first < shape_.outputs; first += strip) {
      const auto ends = [&](int64_t pixel) { return Row{window(pixel), rows_ + pixel * strip}; };
      multiply<false>(pixels, ends, {shape_.size, shape_.line(), shape_.run(), 1},
                      filters + first * shape_.size * shape_.run());
      transpose({y + first * pixels, pixels}, {rows_, strip}, pixels,
                std::min(strip, shape_.outputs - first));
    }
  }

  void add_filter_gradient(float* sums, float* dy, float* x) const {
    load_image(x);
    const int64_t pixels = shape_.pixels();
    const int64_t run = shape_.run();
    const Walk walk{shape_.made(shape_.height), shape_.stride * shape_.line(), shape_.made(shape_.width),
                    shape_.stride * shape_.inputs};
    for (int64_t first = 0; first < shape_.outputs; first += strip) {
      const int64_t outputs = std::min(strip, shape_.outputs - first);
      if (outputs < strip) std::fill_n(rows_, pixels * strip, 0.0F);
      transpose({rows_, strip}, {dy + first * pixels, pixels}, outputs, pixels);
      float* own = sums + first * shape_.size * run;
      const auto ends = [&](int64_t tap) {
        return Row{image_ + tap / run * shape_.line() + tap % run, own + tap * strip};
      };
      multiply<true>(shape_.size * run, ends, walk, rows_);
    }
  }

  void input_gradient(float* dx, float* dy, const float* filters) const {
    const int64_t pixels = shape_.pixels();
    const int64_t outputs = shape_.outputs;
    transpose({rows_, outputs}, {dy, pixels}, outputs, pixels);
    std::fill_n(image_, shape_.image_floats(), 0.0F);
    const int64_t strips = ceil_div(shape_.run(), strip);
    for (int64_t first = 0; first < pixels; first += height) {
      const Rows some = rows_from(first, pixels,
                                  [&](int64_t pixel) { return Row{rows_ + pixel * outputs, window(pixel)}; });
      const float* right = filters;
      for (int64_t line = 0; line < shape_.size; ++line) {
        for (int64_t part = 0; part < strips; ++part, right += outputs * strip) {
          multiply_rows<true>(some, {1, 0, outputs, 1}, right, line * shape_.line() + part * strip);
        }
      }
    }
    for (int64_t y = 0; y < shape_.height; ++y) {
      transpose(planes(dx, y), inner_line(y), shape_.width, shape_.inputs);
    }
  }

 private:
  using Vector = typename Multiplier::Vector;

  static constexpr int64_t strip = int64_t{2} * Multiplier::lanes;
  static constexpr int height = 6;

  struct Row {
    const float* left;
    float* out;
  };

  struct Rows {
    std::array<Row, height> ends;
    int64_t count;
  };

  // How a product's depth lies behind each left row's pointer.
  struct Walk {
    int64_t runs;
    int64_t run_step;
    int64_t length;
    int64_t step;
  };

  float* window(int64_t pixel) const {
    const int64_t width = shape_.made(shape_.width);
    return image_ + shape_.stride * (pixel / width * shape_.line() + pixel % width * shape_.inputs);
  }

  Matrix planes(float* x, int64_t y) const { return {x + y * shape_.width, shape_.height * shape_.width}; }

  Matrix inner_line(int64_t y) const {
    return {image_ + (y + shape_.padding()) * shape_.line() + shape_.padding() * shape_.inputs,
            shape_.inputs};
  }

  void load_image(float* x) const {
    if (shape_.padding() > 0) std::fill_n(image_, shape_.image_floats(), 0.0F);
    for (int64_t y = 0; y < shape_.height; ++y) {
      transpose(inner_line(y), planes(x, y), shape_.inputs, shape_.width);
    }
  }

  // The extents are those of `from`.
  static void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
    for (int64_t first = 0; first < columns; first += strip) {
      const int64_t end = std::min(columns, first + strip);
      for (int64_t row = 0; row < rows; row += 4) {
        int64_t column = first;
        for (; row + 4 <= rows && column + 4 <= end; column += 4) {
          transpose_four({to.row(column) + row, to.row_step}, Matrix{from.row(row) + column, from.row_step});
        }
        for (; column < end; ++column) {
          for (int64_t i = row; i < std::min(rows, row + 4); ++i) to.row(column)[i] = from.row(i)[column];
        }
      }
    }
  }

  // Rows past the end repeat the last one, and are not stored.
  template <class Ends>
  static Rows rows_from(int64_t first, int64_t rows, const Ends& ends) {
    Rows some{{}, std::min<int64_t>(height, rows - first)};
    for (int i = 0; i < height; ++i) some.ends[i] = ends(std::min(first + i, rows - 1));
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
#pragma GCC unroll 6
        for (int i = 0; i < height; ++i) {
          Multiplier::add(sums[i][0], some.ends[i].left + at, pair[0]);
          Multiplier::add(sums[i][1], some.ends[i].left + at, pair[1]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < height; ++i) {
      if (i >= some.count) break;
      Vector* out = reinterpret_cast<Vector*>(some.ends[i].out + out_offset);
      out[0] = Accumulates ? out[0] + sums[i][0] : sums[i][0];
      out[1] = Accumulates ? out[1] + sums[i][1] : sums[i][1];
    }
  }

  ConvolutionShape shape_;
  float* image_;
  float* rows_;
};

}  // namespace braid::cpu
