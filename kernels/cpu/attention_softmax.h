// The softmax of a tile of queries, which takes their keys a block at a time.
//
// Scores have a row for each key and a column for each query. So each lane of a register follows one query,
// and nothing is summed across a register.
#pragma once

#include <array>
#include <limits>

#include "kernels/cpu/attention_heads.h"
#include "kernels/dropout.h"

namespace braid::kernels::cpu {

/// A number for each query of a tile.
using ByQuery = std::array<float, widest_span>;

/// A tile's scores for some keys, and what goes with them. The rows of all are `span` apart.
struct ScoreBlock {
  Range keys;
  float* weights;  ///< First the scores.
  float* gradients;
  float* cap_slopes;
  float* largest;  ///< One row: what was subtracted from the scores before they were exponentiated.
};

template <class Target>
class TileSoftmax {
 public:
  /// `positions` are the tile's queries within their sequence. They may go past its end.
  TileSoftmax(const AttentionOptions& options, const HeadGroup& group, int64_t head, Range positions,
              int64_t row_length)
      : options_(options),
        head_(head),
        positions_(positions),
        span_(positions.size()),
        sequence_(group.queries.size()),
        key_count_(options.key_counts.defined() ? options.key_counts.const_data_ptr<int64_t>()[group.sample]
                                                : group.keys.size()),
        scale_(static_cast<float>(options.scale())),
        scales_first_(options.soft_cap > 0 || options.bias.defined() || scale_ <= 0),
        exponent_scale_(scales_first_ ? 1 : scale_) {
    largest_.fill(lowest);
    const auto [sample, start] = std::div(group.queries.begin, row_length);
    for (int64_t query = 0; drops() && query < span_; ++query) {
      dropout_keys_[query] = options.dropout.row<float>(sample, head, start + positions.begin + query).key;
    }
  }

  /// The whole tiles of keys that any of the queries sees.
  Range keys() const {
    return {seen_by(positions_.begin).begin / tile * tile, round_up(seen_by(positions_.end - 1).end, tile)};
  }

  /// Turns the next block's dot products into weights, which are relative to the largest score so far. Gives
  /// the factor that makes those of the earlier blocks so too.
  ByQuery exponentiate(const ScoreBlock& block) {
    adjust(block);
    mask(block);
    float* scores = block.weights;
    const ByQuery before = largest_;
    fold_keys(largest_, block, [=](const auto& so_far, int64_t first, int64_t /*query*/, auto at) {
      return larger(load(scores + first, at), so_far);
    });
    std::copy_n(largest_.begin(), span_, block.largest);
    const ByQuery factors = relative_to_largest(before.data());
    multiply(sums_, factors);
    multiply(gradient_sums_, factors);
    fold_keys(sums_, block,
              [=, largest = largest_, scale = exponent_scale_](const auto& sum, int64_t first, int64_t query,
                                                               auto at) {
                const auto weight =
                    fast_exp((load(scores + first, at) - load(largest.data() + query, at)) * scale);
                store(scores + first, at, weight);
                return sum + weight;
              });
    return factors;
  }

  void drop(const ScoreBlock& block) const {
    for_each_factor(block,
                    [weights = block.weights](int64_t index, float factor) { weights[index] *= factor; });
  }

  /// What the weights must be multiplied by, once all the blocks have been exponentiated.
  float inverse_sum(int64_t query) const { return 1 / sums_[query]; }

  /// Backward's first pass. The block has its weights, and their gradients after dropout.
  void add_gradients(const ScoreBlock& block) {
    float* weights = block.weights;
    float* gradients = block.gradients;
    // The mask is drawn once. Until the second pass, a weight's sign says whether it was kept.
    for_each_factor(block, [=](int64_t index, float factor) {
      gradients[index] *= factor;
      weights[index] = factor > 0 ? weights[index] : -weights[index];
    });
    fold_keys(gradient_sums_, block, [=](const auto& sum, int64_t first, int64_t /*query*/, auto at) {
      return sum + magnitude(load(weights + first, at)) * load(gradients + first, at);
    });
  }

  /// Its second pass leaves the final weights after dropout, and the gradients of the scaled dot products.
  /// `bias_gradient` is this head's, or null.
  void backward(const ScoreBlock& block, float* bias_gradient) const {
    float* weights = block.weights;
    float* gradients = block.gradients;
    ByQuery factors = relative_to_largest(block.largest);
    ByQuery means;
    for (int64_t query = 0; query < span_; ++query) {
      factors[query] *= inverse_sum(query);
      means[query] = gradient_sums_[query] * inverse_sum(query);
    }
    const auto kept_scale = static_cast<float>(1 / (1 - options_.dropout.rate));
    for_each_score(block, [=](int64_t first, int64_t query, auto at) {
      const auto weight = load(weights + first, at) * load(factors.data() + query, at);
      store(gradients + first, at,
            magnitude(weight) * (load(gradients + first, at) - load(means.data() + query, at)));
      store(weights + first, at, larger(0, weight * kept_scale));
    });
    if (bias_gradient != nullptr) {
      for_each_offset(block,
                      [=](int64_t index, int64_t offset) { bias_gradient[offset] += gradients[index]; });
    }
    if (options_.soft_cap > 0) {
      for_each_score(block, [=, slopes = block.cap_slopes](int64_t first, int64_t /*query*/, auto at) {
        store(gradients + first, at, load(gradients + first, at) * load(slopes + first, at));
      });
    }
  }

 private:
  static constexpr float lowest = std::numeric_limits<float>::lowest();

  bool drops() const { return options_.dropout.rate > 0; }

  // The queries that fill the last tile are treated as the last position. Their results are never stored.
  Range seen_by(int64_t position) const {
    if (!options_.causal) {
      return {0, key_count_};
    }
    const int64_t end = std::min(position + 1, key_count_);
    return {options_.window > 0 ? std::max<int64_t>(0, end - options_.window) : 0, end};
  }

  // Calls `body(first, query, at)`, where the places `at` count from the score `first`, which is that of
  // `query`.
  template <class Body>
  void for_each_score(const ScoreBlock& block, const Body& body) const {
    const int64_t span = span_;
    const int64_t end = block.keys.size() * span;
    for (int64_t query = 0; query < span; query += tile) {
      for (int64_t first = query; first < end; first += span) {
        for_each(Target(), tile, [&](auto at) { body(first, query, at); });
      }
    }
  }

  // Likewise replaces each query's total by `next(total, first, query, at)`, for each key in turn.
  template <class Next>
  void fold_keys(ByQuery& totals, const ScoreBlock& block, const Next& next) const {
    const int64_t span = span_;
    const int64_t end = block.keys.size() * span;
    for (int64_t query = 0; query < span; query += tile) {
      std::array<float, tile> held;  // These stay in registers.
      float* own = held.data();
      for_each(Target(), tile, [&](auto at) { store(own, at, load(totals.data() + query, at)); });
      for (int64_t first = query; first < end; first += span) {
        for_each(Target(), tile, [&](auto at) { store(own, at, next(load(own, at), first, query, at)); });
      }
      for_each(Target(), tile, [&](auto at) { store(totals.data() + query, at, load(own, at)); });
    }
  }

  ByQuery relative_to_largest(const float* scores) const {
    ByQuery weights;
    for_each(Target(), span_, [&](auto at) {
      store(weights.data(), at, fast_exp((load(scores, at) - load(largest_.data(), at)) * exponent_scale_));
    });
    return weights;
  }

  void multiply(ByQuery& totals, const ByQuery& factors) const {
    for_each(Target(), span_,
             [&](auto at) { store(totals.data(), at, load(totals.data(), at) * load(factors.data(), at)); });
  }

  // The scale, the soft cap and the bias. A scale that is alone waits for the exponential.
  void adjust(const ScoreBlock& block) const {
    float* scores = block.weights;
    if (options_.soft_cap > 0) {
      for_each_score(block, [=, scale = scale_, cap = SoftCap(options_.soft_cap), slopes = block.cap_slopes](
                                int64_t first, int64_t /*query*/, auto at) {
        const auto capped = cap.applied_to(load(scores + first, at) * scale);
        store(scores + first, at, capped);
        store(slopes + first, at, cap.slope_at(capped));
      });
    } else if (scales_first_ && scale_ != 1) {
      for_each(Target(), block.keys.size() * span_,
               [=, scale = scale_](auto at) { store(scores, at, load(scores, at) * scale); });
    }
    if (options_.bias.defined()) {
      const float* bias = options_.bias.const_data_ptr<float>() + head_ * options_.bias.size(1);
      for_each_offset(block, [=](int64_t index, int64_t offset) { scores[index] += bias[offset]; });
    }
  }

  // Calls `body` with the index of each real score, and that of its bias among its head's.
  template <class Body>
  void for_each_offset(const ScoreBlock& block, const Body& body) const {
    const int64_t queries = std::min(span_, sequence_ - positions_.begin);
    const int64_t middle = options_.bias.size(1) / 2;
    for (int64_t key = block.keys.begin; key < std::min(block.keys.end, sequence_); ++key) {
      const int64_t index = (key - block.keys.begin) * span_;
      const int64_t offset = middle + key - positions_.begin;
#pragma omp simd
      for (int64_t query = 0; query < queries; ++query) {
        body(index + query, offset - query);
      }
    }
  }

  // Only the keys at either end can be hidden from some of the queries.
  void mask(const ScoreBlock& block) const {
    for (int64_t first = 0; first < span_; first += tile) {
      const int64_t position = positions_.begin + first;
      for (const Range edge :
           {Range{0, seen_by(position + tile - 1).begin}, Range{seen_by(position).end, block.keys.end}}) {
        if (const Range keys = intersect(edge, block.keys); !keys.empty()) {
          hide(block.weights + (keys.begin - block.keys.begin) * span_ + first, keys, position);
        }
      }
    }
  }

  void hide(float* scores, Range keys, int64_t first_position) const {
    std::array<int32_t, tile> firsts;
    std::array<int32_t, tile> ends;
    for (int query = 0; query < tile; ++query) {
      const Range seen = seen_by(first_position + query);
      firsts[query] = static_cast<int32_t>(seen.begin);
      ends[query] = static_cast<int32_t>(seen.end);
    }
    for (auto key = static_cast<int32_t>(keys.begin); key < keys.end; ++key, scores += span_) {
#pragma omp simd
      for (int query = 0; query < tile; ++query) {
        const float score = scores[query];
        const float from_first = key >= firsts[query] ? score : lowest;
        scores[query] = key < ends[query] ? from_first : lowest;
      }
    }
  }

  // Under dropout, calls `body` with the index of each score, and its factor in the mask.
  template <class Body>
  void for_each_factor(const ScoreBlock& block, const Body& body) const {
    if (!drops()) {
      return;
    }
    const DropoutMask::Row<float> any = options_.dropout.row<float>(0, 0, 0);
    const int64_t span = span_;
    for (int64_t first = 0; first < span; first += tile) {
      std::array<RandomKey, tile> keys;
      std::copy_n(dropout_keys_.begin() + first, tile, keys.begin());
      for (int64_t row = 0; row < block.keys.size(); ++row) {
        const auto column = static_cast<uint32_t>(any.first_column + block.keys.begin + row);
#pragma omp simd
        for (int query = 0; query < tile; ++query) {
          body(row * span + first + query, keys[query].word(column) >= any.threshold ? any.scale : 0.0F);
        }
      }
    }
  }

  const AttentionOptions& options_;
  int64_t head_;
  Range positions_;
  int64_t span_;
  int64_t sequence_;
  int64_t key_count_;
  float scale_;
  bool scales_first_;
  float exponent_scale_;
  ByQuery largest_;
  ByQuery sums_{};           // Of the weights.
  ByQuery gradient_sums_{};  // Of their products with their gradients.
  std::array<RandomKey, widest_span> dropout_keys_;
};

}  // namespace braid::kernels::cpu
