// Moves images between a tensor's layout, which is channels-first, and the convolutions', which is
// channels-last.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/cpu/prefetcher.h"
#include "kernels/cpu/square.h"
#include "support/range.h"

namespace braid::kernels::cpu {

/// The layout of an image that is channels-last, with a border of zeros.
struct PaddedImage {
  int64_t height;
  int64_t width;
  int64_t padding;
  int64_t words;  ///< In each pixel.

  int64_t line() const { return (width + 2 * padding) * words; }
  /// Coordinates in the border are negative, or past the end.
  int64_t offset(int64_t y, int64_t x) const { return (y + padding) * line() + (x + padding) * words; }
  /// A register may reach past the last pixel.
  int64_t floats() const { return round_up((height + 2 * padding) * line(), 16) + 16; }
};

/// A tensor's images.
template <class T>
struct Images {
  T* data;
  int64_t channels;
  int64_t pixels;

  int64_t size() const { return channels * pixels; }
  T* plane(int64_t sample, int64_t channel) const { return data + sample * size() + channel * pixels; }
  Prefetcher prefetcher(Range samples, int64_t calls) const {
    return {plane(samples.begin, 0), samples.size() * size(), calls};
  }
};

/// Some planes of a tensor, read as planes of words. A word of bf16 takes an element from each of two planes.
template <class Multiplier>
struct WordPlanes {
  using Element = typename Multiplier::Element;

  const Element* data;
  int64_t pixels;
  int64_t planes;
  int64_t full_planes;  ///< Those whose words have all their elements.
  int64_t step;         ///< From one plane of words to the next.
  int64_t to_second;    ///< From a word's first element to its second.

  /// A word has neighbouring channels.
  static WordPlanes of_sample(const Images<Element>& images, int64_t sample) {
    return {.data = images.plane(sample, 0),
            .pixels = images.pixels,
            .planes = ceil_div(images.channels, per_word),
            .full_planes = images.channels / per_word,
            .step = per_word * images.pixels,
            .to_second = images.pixels};
  }

  /// A word has the first of `samples`, and the next if there is one.
  static WordPlanes of_samples(const Images<Element>& images, Range samples, Range channels) {
    return {.data = images.plane(samples.begin, channels.begin),
            .pixels = images.pixels,
            .planes = channels.size(),
            .full_planes = samples.size() >= per_word ? channels.size() : 0,
            .step = images.pixels,
            .to_second = images.size()};
  }

  /// Fills the inside of an image whose border is zero. Zeros may run up to a register past any pixel's end.
  void copy_to(float* image, const PaddedImage& layout) const {
    std::array<float*, lanes> places{};
    int64_t y = 0;
    int64_t x = 0;
    for (int64_t pixel = 0; pixel < pixels; pixel += lanes) {
      const int64_t count = std::min<int64_t>(lanes, pixels - pixel);
      for (int64_t i = 0; i < count; ++i) {
        places[i] = image + layout.offset(y, x);
        if (++x == layout.width) {
          x = 0;
          ++y;
        }
      }
      // The last planes may not fill a register. They go first, as their zeros run over into later pixels.
      for (int64_t plane = (planes - 1) / lanes * lanes; plane >= 0; plane -= lanes) {
        Square<Multiplier> square;
        load(square, plane, pixel);
        square.transpose();
        for (int64_t i = 0; i < count; ++i) {
          *reinterpret_cast<Vector*>(places[i] + plane) = square.rows[i];
        }
      }
    }
  }

 private:
  using Vector = typename Multiplier::Vector;
  static constexpr int lanes = Multiplier::lanes;
  static constexpr int per_word = Multiplier::per_word;

  void load(Square<Multiplier>& square, int64_t first_plane, int64_t pixel) const {
    const int64_t count = std::min<int64_t>(lanes, pixels - pixel);
    for (int row = 0; row < lanes; ++row) {
      const int64_t plane = first_plane + row;
      if (plane < full_planes && count == lanes) {
        Multiplier::load_words(&square.rows[row], data + plane * step + pixel, to_second);
      } else if (plane < planes) {
        std::array<Element, size_t{per_word} * lanes> parts{};
        for (int64_t part = 0; part < (plane < full_planes ? per_word : 1); ++part) {
          std::copy_n(data + plane * step + part * to_second + pixel, count, &parts[part * lanes]);
        }
        Multiplier::load_words(&square.rows[row], parts.data(), lanes);
      } else {
        square.rows[row] = Vector{};
      }
    }
  }
};

/// Writes some channels of one sample from `sums`, where each pixel has `step` floats.
template <class Multiplier>
void store_planes(const Images<typename Multiplier::Element>& to, int64_t sample, Range channels,
                  const float* sums, int64_t step) {
  using Vector = typename Multiplier::Vector;
  constexpr int lanes = Multiplier::lanes;
  for (int64_t pixel = 0; pixel < to.pixels; pixel += lanes) {
    const int64_t count = std::min<int64_t>(lanes, to.pixels - pixel);
    for (int64_t first = 0; first < channels.size(); first += lanes) {
      Square<Multiplier> square;
#pragma GCC unroll 16
      for (int row = 0; row < lanes; ++row) {
        square.rows[row] = *reinterpret_cast<const Vector*>(
            sums + (pixel + std::min<int64_t>(row, count - 1)) * step + first);
      }
      square.transpose();
      for (int64_t row = 0; row < std::min<int64_t>(lanes, channels.size() - first); ++row) {
        auto* out = to.plane(sample, channels.begin + first + row) + pixel;
        if (count == lanes) {
          Multiplier::narrow(out, &square.rows[row]);
        } else {
          std::array<typename Multiplier::Element, lanes> all;
          Multiplier::narrow(all.data(), &square.rows[row]);
          std::copy_n(all.data(), count, out);
        }
      }
    }
  }
}

}  // namespace braid::kernels::cpu
