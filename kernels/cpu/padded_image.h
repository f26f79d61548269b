// An image as the convolutions read it: padded with zeros, and channels-last.
#pragma once

#include <algorithm>

#include "kernels/cpu/matrix.h"
#include "support/range.h"

namespace braid::kernels::cpu {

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
  int64_t result_floats() const { return pixels() * round_up(outputs, strip); }
};

/// The extents are those of `from`. It goes through `Strip` of its columns at a time.
template <int64_t Strip>
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t first = 0; first < columns; first += Strip) {
    const int64_t end = std::min(columns, first + Strip);
    for (int64_t row = 0; row < rows; row += 4) {
      int64_t column = first;
      for (; row + 4 <= rows && column + 4 <= end; column += 4) {
        transpose_four({to.row(column) + row, to.row_step}, Matrix{from.row(row) + column, from.row_step});
      }
      for (; column < end; ++column) {
        for (int64_t i = row; i < std::min(rows, row + 4); ++i) {
          to.row(column)[i] = from.row(i)[column];
        }
      }
    }
  }
}

/// A view of `shape.image_floats()` floats. Its padding is the owner's to clear.
template <int64_t Strip>
struct PaddedImage {
  const ConvolutionShape& shape;
  float* data;

  /// These two take an image that is channels-first.
  void load(float* x) const {
    for (int64_t y = 0; y < shape.height; ++y) {
      transpose<Strip>(inner_line(y), planes(x, y), shape.inputs, shape.width);
    }
  }

  void store(float* x) const {
    for (int64_t y = 0; y < shape.height; ++y) {
      transpose<Strip>(planes(x, y), inner_line(y), shape.width, shape.inputs);
    }
  }

  Matrix planes(float* x, int64_t y) const { return {x + y * shape.width, shape.height * shape.width}; }

  Matrix inner_line(int64_t y) const {
    return {data + (y + shape.padding()) * shape.line() + shape.padding() * shape.inputs, shape.inputs};
  }
};

}  // namespace braid::kernels::cpu
