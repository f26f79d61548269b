// A direct convolution of one image at a time, from a multiplier's words to fp32 sums.
//
// The image is padded and turned channels-last in a space that stays in the cache. Each row of a filter then
// meets one contiguous run, at any stride, and all three passes are matrix products whose left rows are
// pointers into that space.
#pragma once

#include "kernels/cpu/padded_image.h"
#include "kernels/cpu/pointer_product.h"

namespace braid::kernels::cpu {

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
      const auto ends = [&](int64_t pixel) { return RowEnds{window(pixel), rows_ + pixel * strip}; };
      Product::template multiply<false>(pixels, ends, {shape_.size, shape_.line(), shape_.run(), 1},
                                        filters + first * shape_.size * shape_.run());
      transpose<strip>({y + first * pixels, pixels}, {rows_, strip}, pixels,
                       std::min(strip, shape_.outputs - first));
    }
  }

  void add_filter_gradient(float* sums, float* dy, float* x) const {
    load_image(x);
    const int64_t pixels = shape_.pixels();
    const int64_t run = shape_.run();
    const int64_t height = shape_.made(shape_.height);
    const int64_t width = shape_.made(shape_.width);
    const int64_t band = std::max<int64_t>(1, pixels_in_cache / width);
    for (int64_t first = 0; first < shape_.outputs; first += strip) {
      const int64_t outputs = std::min(strip, shape_.outputs - first);
      if (outputs < strip) {
        std::fill_n(rows_, pixels * strip, 0.0F);
      }
      transpose<strip>({rows_, strip}, {dy + first * pixels, pixels}, outputs, pixels);
      float* own = sums + first * shape_.size * run;
      for (int64_t top = 0; top < height; top += band) {
        const Walk walk{std::min(band, height - top), shape_.stride * shape_.line(), width,
                        shape_.stride * shape_.inputs};
        for (int64_t line = 0; line < shape_.size; ++line) {
          const float* taps = window(top * width) + line * shape_.line();
          const auto ends = [&](int64_t tap) {
            return RowEnds{taps + tap, own + (line * run + tap) * strip};
          };
          Product::template multiply<true>(run, ends, walk, rows_ + top * width * strip);
        }
      }
    }
  }

  void input_gradient(float* dx, float* dy, const float* filters) const {
    const int64_t pixels = shape_.pixels();
    const int64_t outputs = shape_.outputs;
    transpose<strip>({rows_, outputs}, {dy, pixels}, outputs, pixels);
    std::fill_n(image_, shape_.image_floats(), 0.0F);
    const int64_t strips = ceil_div(shape_.run(), strip);
    for (int64_t first = 0; first < pixels; first += Product::height) {
      const auto some = Product::rows_from(
          first, pixels, [&](int64_t pixel) { return RowEnds{rows_ + pixel * outputs, window(pixel)}; });
      const float* right = filters;
      for (int64_t line = 0; line < shape_.size; ++line) {
        for (int64_t part = 0; part < strips; ++part, right += outputs * strip) {
          Product::template multiply_rows<true>(some, {1, 0, outputs, 1}, right,
                                                line * shape_.line() + part * strip);
        }
      }
    }
    PaddedImage<strip>{shape_, image_}.store(dx);
  }

 private:
  using Product = PointerProduct<Multiplier>;

  static constexpr int64_t strip = Product::strip;
  // Every tap reads all of a band of the output's gradient, which should stay in the first-level cache.
  static constexpr int64_t pixels_in_cache = 200;

  float* window(int64_t pixel) const {
    const int64_t width = shape_.made(shape_.width);
    return image_ + shape_.stride * (pixel / width * shape_.line() + pixel % width * shape_.inputs);
  }

  void load_image(float* x) const {
    if (shape_.padding() > 0) {
      std::fill_n(image_, shape_.image_floats(), 0.0F);
    }
    PaddedImage<strip>{shape_, image_}.load(x);
  }

  ConvolutionShape shape_;
  float* image_;
  float* rows_;
};

}  // namespace braid::kernels::cpu
