// Where attention's heads lie in its tensors, and a thread's copies of them.
#pragma once

#include "kernels/cpu/loops.h"
#include "kernels/cpu/tile_product.h"
#include "kernels/kernels.h"
#include "support/range.h"

namespace braid::kernels::cpu {

/// The queries in a tile, at most.
inline constexpr int64_t widest_span = 2 * tile;
/// The scores of a block of keys, which stay in the first-level cache.
inline constexpr int64_t block_scores = 4096;

/// The queries in a tile. More of them share each read of the keys, but compute more scores that are masked.
inline int64_t span_for(int64_t keys, int64_t per_word) {
  return per_word == 2 && keys >= 1024 ? widest_span : tile;
}

/// One head of one sequence, which is some rows of a [samples, positions, features] tensor.
template <class Target>
class Head {
 public:
  Head(const at::Tensor& tensor, Range rows, int64_t head, int64_t size)
      : data_(Target::data(tensor) + rows.begin * tensor.size(2) + head * size),
        step_(tensor.size(2)),
        sequence_(rows.size()),
        size_(size) {}

  /// In the multiplier's words. What lies past the sequence's end or the head's reads as zeros.
  void read(Matrix words, Range positions) const {
    using Element = typename Target::Multiplier::Element;
    if (positions.end > sequence_ || size_ % tile != 0) {
      std::fill_n(words.data, positions.size() * words.row_step, 0.0F);
    }
    const int64_t size = size_;
    const int64_t step = step_;
    const int64_t rows = std::min(positions.end, sequence_) - positions.begin;
    const auto* in = data_ + positions.begin * step;
    for (int64_t row = 0; row < rows; ++row, in += step) {
      auto* out = reinterpret_cast<Element*>(words.row(row));
      if (std::is_same_v<Element, typename Target::Element> && size % tile == 0) {
        // The rows are far apart, and with so few instructions, many of them are fetched at once.
        for (int64_t first = 0; first < size; first += tile) {
          std::memcpy(static_cast<void*>(out + first), in + first, tile * sizeof(Element));
        }
      } else {
        for_each(Target(), size, [=](auto at) { store(out, at, load(in, at)); });
      }
    }
  }

  /// `scale_of` takes the number of a row of `from`.
  template <class Scale>
  void write(Matrix from, Range positions, const Scale& scale_of) const {
    for (int64_t position = positions.begin; position < std::min(positions.end, sequence_); ++position) {
      const float* in = from.row(position - positions.begin);
      const float scale = scale_of(position - positions.begin);
      auto* out = data_ + position * step_;
      for_each(Target(), size_, [=](auto at) { store(out, at, load(in, at) * scale); });
    }
  }

 private:
  typename Target::Element* data_;
  int64_t step_;
  int64_t sequence_;
  int64_t size_;
};

/// One key/value head of one sequence, with the query heads that share it.
struct HeadGroup {
  static int64_t count(const at::Tensor& qkv, const AttentionOptions& options) {
    return (options.sequences != nullptr ? options.sequences->count() : qkv.size(0)) * options.kv_heads;
  }

  HeadGroup(const at::Tensor& qkv, const AttentionOptions& options, int64_t index)
      : sample(index / options.kv_heads),
        query_heads(split(options.heads,
                          {static_cast<int>(index % options.kv_heads), static_cast<int>(options.kv_heads)})),
        key_head((options.memory.defined() ? 0 : options.heads) + index % options.kv_heads),
        value_head(key_head + options.kv_heads) {
    if (options.sequences != nullptr) {
      queries = (*options.sequences)[sample];
      keys = options.key_sequences()[sample];
    } else {
      queries = {sample * qkv.size(1), (sample + 1) * qkv.size(1)};
      keys = {sample * options.keys(qkv), (sample + 1) * options.keys(qkv)};
    }
  }

  int64_t sample;
  Range query_heads;
  int64_t key_head;
  int64_t value_head;
  Range queries;  ///< Its rows of `qkv`.
  Range keys;     ///< And of the keys' tensor.
};

/// One thread's memory. Heads are padded with zeros to whole tiles. Without `memory`, it only counts
/// `floats`.
struct AttentionWorkspace {
  /// A tile's queries, or their output's gradient, in the words of each product that takes them.
  struct TileWords {
    Matrix rows;
    float* by_feature = nullptr;
    float* by_query = nullptr;
  };

  AttentionWorkspace(int64_t most_keys, const AttentionOptions& options, int64_t per_word, float* memory)
      : width(round_up(options.head_size, tile)) {
    const int64_t length = round_up(most_keys, tile);
    const int64_t span = span_for(most_keys, per_word);
    const auto take = [&](int64_t rows, int64_t row_step) {
      const Matrix matrix{memory == nullptr ? nullptr : memory + floats, row_step};
      floats += rows * row_step;
      return matrix;
    };
    // Floats are words in either direction already.
    const auto for_pairs = [&](int64_t count) { return take(per_word - 1, count / 2).data; };
    keys = take(length, width / per_word);
    values = take(length, width / per_word);
    by_key = for_pairs(length * width);
    key_gradients = take(length, width);
    value_gradients = take(length, width);
    for (TileWords* words : {&queries, &incoming}) {
      *words = {take(span, width / per_word), take(span, width / per_word).data, for_pairs(span * width)};
    }
    result = take(span, width);
    weights = take(length, span).data;
    weight_gradients = take(length, span).data;
    cap_slopes = take(options.soft_cap > 0 ? length : 0, span).data;
    largest_by_block = take(ceil_div(length * span, block_scores), span).data;
    score_words = for_pairs(block_scores);
  }

  int64_t width;
  int64_t floats = 0;
  Matrix keys, values, key_gradients, value_gradients, result;
  float* by_key;  ///< The keys or the values, in words for a sum over them.
  TileWords queries, incoming;
  float* weights;
  float* weight_gradients;
  float* cap_slopes;  ///< The soft cap's derivative at each score.
  float* largest_by_block;
  float* score_words;
};

}  // namespace braid::kernels::cpu
