// A 3 × 3 convolution of stride 1 in fp32, by Winograd's F(2 × 2, 3 × 3) (Lavin and Gray, 2016).
//
// A tile of 2 × 2 outputs takes 16 multiplications for each pair of channels, instead of 36. The 4 × 4 inputs
// under it and the filter are each turned into 16 terms, every term has a matrix product of its own, and the
// tile is a signed sum of their results.
#pragma once

#include "kernels/cpu/convolution_shape.h"
#include "kernels/cpu/pointer_product.h"

namespace braid::kernels::cpu {

/// Of a convolution whose sides are even, and whose inputs fill whole registers.
struct WinogradSizes {
  static constexpr int64_t terms = 16;
  /// Enough to repay fetching the filters, and few enough to stay in the cache.
  static constexpr int64_t tiles_at_once = 48;

  ConvolutionShape shape;

  int64_t tiles() const { return shape.pixels() / 4; }
  int64_t images_at_once() const { return std::max<int64_t>(1, tiles_at_once / tiles()); }
  /// From one tile's terms to the next's. The gap keeps them out of the same sets of the cache.
  int64_t tile_step() const { return terms * shape.inputs + 16; }
  int64_t term_step() const { return tiles_at_once * shape.strip + 16; }
  /// Of the filters' terms, or the sums of their gradient: [terms, strips, inputs, strip].
  int64_t filter_floats() const { return terms * shape.inputs * round_up(shape.outputs, shape.strip); }
  /// Of one image's results: [strips, pixels, strip].
  int64_t result_floats() const { return shape.pixels() * round_up(shape.outputs, shape.strip); }
  int64_t workspace_floats() const {
    return tiles_at_once * tile_step() + terms * term_step() +
           images_at_once() * (result_floats() + shape.input().floats());
  }
};

template <class Multiplier>
class WinogradConvolution {
 public:
  WinogradConvolution(WinogradSizes sizes, float* workspace)
      : sizes_(sizes),
        shape_(sizes.shape),
        input_terms_(workspace),
        output_terms_(input_terms_ + tiles_at_once * sizes.tile_step()),
        results_(output_terms_ + terms * sizes.term_step()),
        images_(results_ + sizes.images_at_once() * sizes_.result_floats()) {
    std::fill(output_terms_, workspace + sizes.workspace_floats(), 0.0F);
  }

  void forward(const Images<float>& y, const Images<float>& x, const float* filters, Range samples) const {
    for_each_group(x, samples, [&](Range group, Range next) {
      const int64_t calls = strips() * terms * ceil_div(group.size() * sizes_.tiles(), Product::height);
      auto prefetch = prefetch_both(y.prefetcher(group, calls), x.prefetcher(next, calls));
      for_each_block(group, [&](Range tiles, int64_t first) {
        for (int64_t term = 0; term < terms; ++term) {
          const auto ends = [&](int64_t tile) {
            return RowEnds{input_term(tile, term), output_term(tile, term)};
          };
          Product::template multiply<false>(tiles.size(), shape_.outputs - first, ends,
                                            {1, 0, shape_.inputs, 1}, filters + filter_offset(term, first),
                                            prefetch);
        }
        for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
          join_output(result(tile, first), tile - tiles.begin);
        }
      });
      for_each_strip(group, [&](int64_t sample, Range outputs, float* results) {
        store_planes<Multiplier>(y, sample, outputs, results, strip);
      });
    });
  }

  void add_filter_gradient(float* sums, const Images<float>& dy, const Images<float>& x,
                           Range samples) const {
    for_each_group(x, samples, [&](Range group, Range next) {
      for_each_strip(group, [&](int64_t sample, Range outputs, float* results) {
        WordPlanes<Multiplier>::of_samples(dy, {sample, sample + 1}, outputs)
            .copy_to(results, shape_.output_strip());
      });
      const int64_t calls = ceil_div(group.size() * sizes_.tiles(), tiles_at_once) * strips() * terms *
                            ceil_div(shape_.inputs, Product::height);
      auto prefetch = prefetch_both(dy.prefetcher(next, calls), x.prefetcher(next, calls));
      for_each_block(group, [&](Range tiles, int64_t first) {
        for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
          spread_gradient(tile - tiles.begin, result(tile, first));
        }
        for (int64_t term = 0; term < terms; ++term) {
          float* own = sums + filter_offset(term, first);
          const auto ends = [&](int64_t input) {
            return RowEnds{input_term(0, term) + input, own + input * strip};
          };
          Product::template multiply<true>(shape_.inputs, shape_.outputs - first, ends,
                                           {1, 0, tiles.size(), sizes_.tile_step()}, output_term(0, term),
                                           prefetch);
        }
      });
    });
  }

 private:
  using Product = PointerProduct<Multiplier>;
  using Vector = typename Multiplier::Vector;

  static constexpr int lanes = Multiplier::lanes;
  static constexpr int64_t strip = Product::strip;
  static constexpr int64_t terms = WinogradSizes::terms;
  static constexpr int64_t tiles_at_once = WinogradSizes::tiles_at_once;

  static Vector& at(float* place) { return *reinterpret_cast<Vector*>(place); }

  int64_t strips() const { return ceil_div(shape_.outputs, strip); }
  float* input_term(int64_t tile, int64_t term) const {
    return input_terms_ + tile * sizes_.tile_step() + term * shape_.inputs;
  }
  float* output_term(int64_t tile, int64_t term) const {
    return output_terms_ + term * sizes_.term_step() + tile * strip;
  }
  int64_t filter_offset(int64_t term, int64_t first) const {
    return term * sizes_.filter_floats() / terms + first * shape_.inputs;
  }

  // A tile's upper left corner. Tiles are counted through a group's images.
  struct Corner {
    int64_t image;
    int64_t y;
    int64_t x;
  };

  Corner corner(int64_t tile) const {
    const int64_t across = shape_.width / 2;
    const int64_t within = tile % sizes_.tiles();
    return {tile / sizes_.tiles(), within / across * 2, within % across * 2};
  }

  float* result(int64_t tile, int64_t first) const {
    const auto [image, y, x] = corner(tile);
    return results_ + image * sizes_.result_floats() + first * shape_.pixels() +
           (y * shape_.width + x) * strip;
  }

  // Calls `body` with each few samples, once their images are loaded, and with the next few.
  template <class Body>
  void for_each_group(const Images<float>& x, Range samples, const Body& body) const {
    const auto group_from = [&](int64_t first) {
      return intersect({first, first + sizes_.images_at_once()}, samples);
    };
    for (Range group = group_from(samples.begin); !group.empty(); group = group_from(group.end)) {
      for (int64_t image = 0; image < group.size(); ++image) {
        WordPlanes<Multiplier>::of_sample(x, group.begin + image)
            .copy_to(images_ + image * shape_.input().floats(), shape_.input());
      }
      body(group, group_from(group.end));
    }
  }

  // Calls `body` with each few tiles, once they have their terms, and the first output of each strip.
  template <class Body>
  void for_each_block(Range group, const Body& body) const {
    const int64_t count = group.size() * sizes_.tiles();
    for (int64_t begin = 0; begin < count; begin += tiles_at_once) {
      const Range tiles{begin, std::min(count, begin + tiles_at_once)};
      for (int64_t tile = begin; tile < tiles.end; ++tile) {
        spread_input(tile - begin, corner(tile));
      }
      for (int64_t first = 0; first < shape_.outputs; first += strip) {
        body(tiles, first);
      }
    }
  }

  // Calls `body` with each sample, each strip of its outputs, and that strip's place among the results.
  template <class Body>
  void for_each_strip(Range group, const Body& body) const {
    for (int64_t image = 0; image < group.size(); ++image) {
      for (int64_t first = 0; first < shape_.outputs; first += strip) {
        body(group.begin + image, Range{first, std::min(shape_.outputs, first + strip)},
             result(image * sizes_.tiles(), first));
      }
    }
  }

  // Each of the three transforms works down the columns, and then does the same along the rows.
  // NOLINTBEGIN(modernize-avoid-c-arrays): a template argument loses a vector's attributes.
  void spread_input(int64_t tile, Corner from) const {
    const int64_t line = shape_.input().line();
    const int64_t inputs = shape_.inputs;
    float* window = images_ + from.image * shape_.input().floats() + from.y * line + from.x * inputs;
    float* spread = input_term(tile, 0);
    for (int64_t channel = 0; channel < inputs; channel += lanes) {
      Vector half[4][4];
#pragma GCC unroll 4
      for (int x = 0; x < 4; ++x) {
        float* in = window + x * inputs + channel;
        half[0][x] = at(in) - at(in + 2 * line);
        half[1][x] = at(in + line) + at(in + 2 * line);
        half[2][x] = at(in + 2 * line) - at(in + line);
        half[3][x] = at(in + line) - at(in + 3 * line);
      }
#pragma GCC unroll 4
      for (int64_t y = 0; y < 4; ++y) {
        float* out = spread + 4 * y * inputs + channel;
        at(out) = half[y][0] - half[y][2];
        at(out + inputs) = half[y][1] + half[y][2];
        at(out + 2 * inputs) = half[y][2] - half[y][1];
        at(out + 3 * inputs) = half[y][1] - half[y][3];
      }
    }
  }

  void join_output(float* pixels, int64_t tile) const {
    const int64_t line = 4 * sizes_.term_step();
    for (const int channel : {0, lanes}) {
      Vector half[2][4];
#pragma GCC unroll 4
      for (int x = 0; x < 4; ++x) {
        float* in = output_term(tile, x) + channel;
        half[0][x] = at(in) + at(in + line) + at(in + 2 * line);
        half[1][x] = at(in + line) - at(in + 2 * line) - at(in + 3 * line);
      }
#pragma GCC unroll 2
      for (int y = 0; y < 2; ++y) {
        float* out = pixels + y * shape_.width * strip + channel;
        at(out) = half[y][0] + half[y][1] + half[y][2];
        at(out + strip) = half[y][1] - half[y][2] - half[y][3];
      }
    }
  }

  // The transpose of `join_output`.
  void spread_gradient(int64_t tile, float* pixels) const {
    const int64_t line = shape_.width * strip;
    const int64_t step = sizes_.term_step();
    for (const int channel : {0, lanes}) {
      Vector half[4][2];
#pragma GCC unroll 2
      for (int x = 0; x < 2; ++x) {
        float* in = pixels + x * strip + channel;
        half[0][x] = at(in);
        half[1][x] = at(in) + at(in + line);
        half[2][x] = at(in) - at(in + line);
        half[3][x] = -at(in + line);
      }
#pragma GCC unroll 4
      for (int64_t y = 0; y < 4; ++y) {
        float* out = output_term(tile, 4 * y) + channel;
        at(out) = half[y][0];
        at(out + step) = half[y][0] + half[y][1];
        at(out + 2 * step) = half[y][0] - half[y][1];
        at(out + 3 * step) = -half[y][1];
      }
    }
  }
  // NOLINTEND(modernize-avoid-c-arrays)

  WinogradSizes sizes_;
  ConvolutionShape shape_;
  float* input_terms_;
  float* output_terms_;
  float* results_;
  float* images_;
};

}  // namespace braid::kernels::cpu
