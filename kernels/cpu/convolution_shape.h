// The sizes of one of Braid's own convolutions.
#pragma once

#include "kernels/cpu/image_layout.h"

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
  int64_t output_side(int64_t side) const { return (side + 2 * padding() - size) / stride + 1; }
  int64_t pixels() const { return output_side(height) * output_side(width); }

  PaddedImage input(int64_t per_word = 1) const {
    return {height, width, padding(), ceil_div(inputs, per_word)};
  }
  PaddedImage output(int64_t per_word) const {
    return {output_side(height), output_side(width), padding(), ceil_div(outputs, per_word)};
  }
  /// One strip of the output's channels.
  PaddedImage output_strip() const { return {output_side(height), output_side(width), 0, strip}; }
};

}  // namespace braid::kernels::cpu
