// A direct convolution of one image at a time, from a multiplier's words to fp32 sums.
//
// The image is padded and transposed to channels-last in a space that stays in the cache. Each row of a
// filter then meets one contiguous run, at any stride, and all three passes are matrix products whose left
// rows are pointers into that space. The products prefetch the tensors' memory that the next change of layout
// needs.
#pragma once

#include <cstring>

#include "kernels/cpu/convolution_plan.h"

namespace braid::kernels::cpu {

/// Filters as [results, sources, taps]. For the input's gradient, the inputs are the results.
template <class T>
struct FilterView {
  const T* data;
  int64_t results;
  int64_t result_step;
  int64_t sources;
  int64_t source_step;
};

/// The floats that a `DirectConvolution` needs for results of `pixels`.
inline int64_t direct_workspace_floats(const ConvolutionPlan& plan, int64_t pixels, int64_t strip) {
  return plan.source.floats() + pixels * strip;
}

template <class Multiplier>
class DirectConvolution {
 public:
  using Element = typename Multiplier::Element;

  DirectConvolution(const ConvolutionPlan& plan, float* workspace)
      : plan_(plan), image_(workspace), rows_(workspace + plan.source.floats()) {
    std::fill(image_, rows_, 0.0F);
  }

  /// Fills some strips of `packed`, which is [strips, depth, strip].
  static void pack(float* packed, const ConvolutionPlan& plan, FilterView<Element> filters, Range strips) {
    const int64_t words = plan.source.words;
    std::fill(packed + strips.begin * plan.depth() * strip, packed + strips.end * plan.depth() * strip, 0.0F);
    for (int64_t first = strips.begin * strip; first < strips.end * strip; first += strip) {
      const int64_t columns = std::min(strip, filters.results - first);
      for (int64_t source = 0; source < filters.sources; ++source) {
        for (int64_t tap = 0; tap < std::ssize(plan.taps); ++tap) {
          float* row = packed + first * plan.depth() + (tap * words + source / per_word) * strip;
          const Element* in =
              filters.data + first * filters.result_step + source * filters.source_step + plan.taps[tap];
          for (int64_t column = 0; column < columns; ++column) {
            std::memcpy(reinterpret_cast<char*>(row + column) + source % per_word * sizeof(Element),
                        in + column * filters.result_step, sizeof(Element));
          }
        }
      }
    }
  }

  /// Gives the output or the input's gradient, according to the plan.
  void convolve(const Images<Element>& results, const Images<Element>& sources, const float* packed,
                Range samples) const {
    const int64_t tiles = ceil_div(results.channels, strip) * ceil_div(results.pixels, Product::height);
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      WordPlanes<Multiplier>::of_sample(sources, sample).copy_to(image_, plan_.source);
      auto prefetch =
          prefetch_both(results.prefetcher({sample, sample + 1}, tiles),
                        sources.prefetcher({sample + 1, std::min(samples.end, sample + 2)}, tiles));
      for (int64_t first = 0; first < results.channels; first += strip) {
        const Range channels{first, std::min(results.channels, first + strip)};
        for (const ConvolutionPlan::Phase& phase : plan_.phases) {
          const auto ends = [windows = phase.windows.data(), image = image_, rows = rows_](int64_t row) {
            return RowEnds{image + windows[row].offset, rows + windows[row].result * strip};
          };
          Product::template multiply<false>(
              std::ssize(phase.windows), channels.size(), ends, phase.walk,
              packed + first * plan_.depth() + phase.first_tap * plan_.source.words * strip, prefetch);
        }
        store_planes<Multiplier>(results, sample, channels, rows_, strip);
      }
    }
  }

  /// `sums` is [strips, size, size, inputs, strip]. Of the plan it takes only the source, with a word for
  /// each input, as a word of bf16 here has two samples.
  void add_filter_gradient(float* sums, const ConvolutionShape& shape, const Images<Element>& dy,
                           const Images<Element>& x, Range samples) const {
    const int64_t height = shape.output_side(shape.height);
    const int64_t width = shape.output_side(shape.width);
    const int64_t band = std::max<int64_t>(1, pixels_in_cache / width);
    const int64_t line = plan_.source.line();
    const int64_t run = shape.size * shape.inputs;
    const int64_t tiles =
        ceil_div(shape.outputs, strip) * ceil_div(height, band) * shape.size * ceil_div(run, Product::height);
    for (int64_t sample = samples.begin; sample < samples.end; sample += per_word) {
      const Range now = intersect({sample, sample + per_word}, samples);
      const Range next = intersect({now.end, now.end + per_word}, samples);
      WordPlanes<Multiplier>::of_samples(x, now, {0, shape.inputs}).copy_to(image_, plan_.source);
      auto prefetch = prefetch_both(x.prefetcher(next, tiles), dy.prefetcher(next, tiles));
      for (int64_t first = 0; first < shape.outputs; first += strip) {
        const Range outputs{first, std::min(shape.outputs, first + strip)};
        WordPlanes<Multiplier>::of_samples(dy, now, outputs).copy_to(rows_, shape.output_strip());
        for (int64_t top = 0; top < height; top += band) {
          const Walk walk{std::min(band, height - top), shape.stride * line, width,
                          shape.stride * shape.inputs};
          for (int64_t row = 0; row < shape.size; ++row) {
            const auto ends = [taps = image_ + (top * shape.stride + row) * line,
                               own = sums + (first * shape.size + row * strip) * run](int64_t tap) {
              return RowEnds{taps + tap, own + tap * strip};
            };
            Product::template multiply<true>(run, outputs.size(), ends, walk, rows_ + top * width * strip,
                                             prefetch);
          }
        }
      }
    }
  }

 private:
  using Product = PointerProduct<Multiplier>;

  static constexpr int64_t strip = Product::strip;
  static constexpr int64_t per_word = Multiplier::per_word;
  // Every tap reads all of a band of the output's gradient, which should stay in the first-level cache.
  static constexpr int64_t pixels_in_cache = 200;

  const ConvolutionPlan& plan_;
  float* image_;
  float* rows_;
};

}  // namespace braid::kernels::cpu
