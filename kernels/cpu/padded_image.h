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

/// The extents are those of `from`. Of the matrix whose rows are further apart, it finishes `Strip` floats of
/// four rows at a time. More rows would evict each other from the cache, as planes are often a power of two
/// apart.
template <int64_t Strip>
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  const bool goes_down = to.row_step > from.row_step;
  const int64_t length = (goes_down ? rows : columns) / 4 * 4;
  const int64_t breadth = (goes_down ? columns : rows) / 4 * 4;
  for (int64_t first = 0; first < length; first += Strip) {
    for (int64_t across = 0; across < breadth; across += 4) {
      for (int64_t along = first; along < std::min(length, first + Strip); along += 4) {
        const int64_t row = goes_down ? along : across;
        const int64_t column = goes_down ? across : along;
        transpose_four(to.from_row(column).from_column(row), from.from_row(row).from_column(column));
      }
    }
  }
  for (int64_t row = columns % 4 == 0 ? rows / 4 * 4 : 0; row < rows; ++row) {
    for (int64_t column = row < rows / 4 * 4 ? columns / 4 * 4 : 0; column < columns; ++column) {
      to.row(column)[row] = from.row(row)[column];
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
