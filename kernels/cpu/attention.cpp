// Tiled attention. A thread takes one key/value head of one sequence, and walks its queries a tile
// at a time against only the keys that they may see. Scores never leave the cache, and backward draws
// them and the dropout mask again, so forward saves nothing but its input.
//
// The scores have a row for each key and a column for each query. So each lane of a register follows one
// query, and the softmax never has to sum across a register.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <limits>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/tile_product.h"

namespace braid::kernels {
namespace {

using at::Tensor;
using cpu::Matrix;
using cpu::tile;

// One thread's fp32 copies of a head, padded with zeros to whole tiles.
struct Workspace {
  Workspace(int64_t sequence, int64_t head_size, bool has_cap, bool has_pairs, float* memory)
      : length(round_up(sequence, tile)), width(round_up(head_size, tile)) {
    const auto take = [&](int64_t rows, int64_t row_step) {
      const Matrix matrix{memory == nullptr ? nullptr : memory + floats, row_step};
      floats += rows * row_step;
      return matrix;
    };
    for (Matrix* matrix : {&keys, &values, &key_gradients, &value_gradients}) {
      *matrix = take(length, width);
    }
    for (Matrix* matrix : {&queries, &incoming, &result}) {
      *matrix = take(tile, width);
    }
    by_feature = take(width, tile);
    for (Matrix* matrix : {&weights, &weight_gradients}) {
      *matrix = take(length, tile);
    }
    if (has_cap) {
      cap_slopes = take(length, tile).data;
    }
    if (!has_pairs) {
      return;
    }
    for (float** words : {&key_words, &value_words, &words_by_key}) {
      *words = take(length / 2, width).data;
    }
    query_words = take(tile / 2, width).data;
    score_words = take(length / 2, tile).data;
  }

  int64_t length;
  int64_t width;
  int64_t floats = 0;
  Matrix keys, values, key_gradients, value_gradients;
  Matrix queries, incoming, result, by_feature, weights, weight_gradients;
  float* cap_slopes = nullptr;  // The soft cap's derivative at each score.
  // Where those are rounded to pairs, for a multiplier that takes them.
  float* key_words = nullptr;
  float* value_words = nullptr;
  float* words_by_key = nullptr;
  float* query_words = nullptr;
  float* score_words = nullptr;
};

// A number for each query of a tile.
using ByQuery = std::array<float, tile>;

ByQuery all_of(float value) {
  ByQuery values;
  values.fill(value);
  return values;
}

// Calls `body(row, query)` for the given number of rows of scores. It may depend on no other query.
template <class Body>
void for_each_score(int64_t rows, const Body& body) {
  for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
    for (int query = 0; query < tile; ++query) {
      body(row, query);
    }
  }
}

// One head of one sequence, which is some rows of a [samples, positions, features] tensor.
template <class T>
class Head {
 public:
  Head(const Tensor& tensor, Range rows, int64_t head, int64_t size)
      : data_(static_cast<T*>(tensor.data_ptr()) + rows.begin * tensor.size(2) + head * size),
        step_(tensor.size(2)),
        sequence_(rows.size()),
        size_(size) {}

  // What lies past the sequence's end or the head's loads as zeros.
  void load(Matrix to, Range positions) const {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      float* out = to.row(position - positions.begin);
      const int64_t size = position < sequence_ ? size_ : 0;
      const T* in = data_ + std::min(position, sequence_ - 1) * step_;
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) {
        out[i] = in[i];
      }
      std::fill(out + size, out + to.row_step, 0.0F);
    }
  }

  // `scale_of` takes the number of a row of `from`.
  template <class Scale>
  void store(Matrix from, Range positions, const Scale& scale_of) const {
    for (int64_t position = positions.begin; position < std::min(positions.end, sequence_); ++position) {
      const float* in = from.row(position - positions.begin);
      const float scale = scale_of(position - positions.begin);
      T* out = data_ + position * step_;
#pragma omp simd
      for (int64_t i = 0; i < size_; ++i) {
        out[i] = in[i] * scale;
      }
    }
  }

 private:
  T* data_;
  int64_t step_;
  int64_t sequence_;
  int64_t size_;
};

// A sample's rows of `qkv` and of the keys' tensor, or those of a sequence in a packed row.
struct SequenceRows {
  SequenceRows(const Tensor& qkv, const AttentionOptions& options, int64_t index) {
    if (options.sequences != nullptr) {
      queries = (*options.sequences)[index];
      keys = options.key_sequences()[index];
    } else {
      queries = {index * qkv.size(1), (index + 1) * qkv.size(1)};
      keys = {index * options.keys(qkv), (index + 1) * options.keys(qkv)};
    }
  }

  Range queries;
  Range keys;
};

int64_t sequence_count(const Tensor& qkv, const AttentionOptions& options) {
  return options.sequences != nullptr ? options.sequences->count() : qkv.size(0);
}

// The work on one key/value head of one sequence.
template <class Target>
class HeadGroup {
 public:
  HeadGroup(const Tensor& qkv, const AttentionOptions& options, const Workspace& space, int64_t task)
      : qkv_(qkv),
        memory_(options.memory.defined() ? options.memory : qkv),
        options_(options),
        space_(space),
        sample_(task / options.kv_heads),
        rows_(qkv, options, sample_),
        length_(round_up(rows_.keys.size(), tile)),
        query_heads_(split(options.heads,
                           {static_cast<int>(task % options.kv_heads), static_cast<int>(options.kv_heads)})),
        key_head_((options.memory.defined() ? 0 : options.heads) + task % options.kv_heads),
        value_head_(key_head_ + options.kv_heads),
        key_count_(options.key_counts.defined() ? options.key_counts.const_data_ptr<int64_t>()[sample_]
                                                : rows_.keys.size()),
        scale_(static_cast<float>(options.scale())) {
    key_head(memory_, key_head_).load(space.keys, {0, length_});
    key_head(memory_, value_head_).load(space.values, {0, length_});
    keys_ = by_features(space.keys, space.key_words);
  }

  void forward(const Tensor& y) const {
    const Matrix values = by_keys(space_.values);
    for_each_tile([&](const Tile& at, const ByQuery& inverse_sums) {
      if (options_.dropout.rate > 0) {
        for_each_factor(
            at, [weights = space_.weights.data](int64_t index, float factor) { weights[index] *= factor; });
      }
      sum_over_keys(space_.weights, values, at);
      head(y, at.head).store(space_.result, at.rows, [&](int64_t query) { return inverse_sums[query]; });
    });
  }

  // The bias's gradient is still by sample.
  void backward(const Tensor& dy, const AttentionGradients& gradients) const {
    for (const Matrix& sums : {space_.key_gradients, space_.value_gradients}) {
      std::fill_n(sums.data, length_ * space_.width, 0.0F);
    }
    const Matrix values = by_features(space_.values, space_.value_words);
    const Matrix keys = by_keys(space_.keys);
    for_each_tile([&](const Tile& at, const ByQuery& inverse_sums) {
      const Matrix dscores = space_.weight_gradients;
      head(dy, at.head).load(space_.incoming, at.rows);
      against_keys(dscores, values, space_.incoming, at, 1);
      softmax_backward(at, inverse_sums);
      if (gradients.bias.defined()) {
        float* sums =
            gradients.bias.data_ptr<float>() + (sample_ * options_.heads + at.head) * options_.bias.size(1);
        for_each_offset(at, [&](int64_t index, int64_t offset) { sums[offset] += dscores.data[index]; });
      }
      cap_backward(at);
      add_over_queries(space_.value_gradients, space_.weights, space_.incoming, at);
      add_over_queries(space_.key_gradients, dscores, space_.queries, at);
      sum_over_keys(dscores, keys, at);
      head(gradients.qkv, at.head).store(space_.result, at.rows, [&](int64_t /*query*/) { return scale_; });
    });
    const Tensor& dmemory = gradients.memory.defined() ? gradients.memory : gradients.qkv;
    key_head(dmemory, key_head_).store(space_.key_gradients, {0, length_}, [&](int64_t /*key*/) {
      return scale_;
    });
    key_head(dmemory, value_head_).store(space_.value_gradients, {0, length_}, [](int64_t /*key*/) {
      return 1.0F;
    });
  }

 private:
  using Multiplier = typename Target::Multiplier;
  static constexpr int per_word = Multiplier::per_word;

  // Some queries of one head, and the whole tiles of keys that they may see. Its scores start at row 0.
  struct Tile {
    int64_t head;
    Range rows;
    Range keys;
  };

  Head<typename Target::Element> head(const Tensor& tensor, int64_t index) const {
    return {tensor, rows_.queries, index, options_.head_size};
  }
  Head<typename Target::Element> key_head(const Tensor& tensor, int64_t index) const {
    return {tensor, rows_.keys, index, options_.head_size};
  }

  // All the keys or values, in words for a sum over their features, or over themselves.
  Matrix by_features(Matrix rows, float* spare) const {
    return cpu::words_along_rows<Multiplier>(rows, length_, space_.width, spare);
  }
  Matrix by_keys(Matrix rows) const {
    return cpu::words_along_columns<Multiplier>(rows, length_, space_.width, space_.words_by_key);
  }

  // The scaled dot product of each of the tile's rows of `key_words` with each row of `by_query`.
  void against_keys(Matrix out, Matrix key_words, Matrix by_query, const Tile& at, float scale) const {
    const Matrix words = cpu::words_along_rows<Multiplier>(by_query, tile, space_.width, space_.query_words);
    const int64_t depth = ceil_div(options_.head_size, per_word);
    for (int64_t word = 0; word < depth; word += 4) {
      for (int64_t query = 0; query < tile; query += 4) {
        cpu::transpose_four(space_.by_feature.from_row(word).from_column(query),
                            words.from_row(query).from_column(word));
      }
    }
    cpu::tile_product<Multiplier, false>(out, key_words.from_row(at.keys.begin), space_.by_feature,
                                         {at.keys.size(), tile, depth}, scale);
  }

  // Each query's result: the rows of `key_words`, weighted by its scores.
  void sum_over_keys(Matrix scores, Matrix key_words, const Tile& at) const {
    const Matrix words =
        cpu::words_along_columns<Multiplier>(scores, at.keys.size(), tile, space_.score_words);
    cpu::tile_product<Multiplier, false>(space_.result, words.transposed(),
                                         key_words.from_row(at.keys.begin / per_word),
                                         {tile, space_.width, at.keys.size() / per_word}, 1);
  }

  // Adds to each key's sums the rows of `by_query`, weighted by its scores.
  void add_over_queries(Matrix sums, Matrix scores, Matrix by_query, const Tile& at) const {
    cpu::tile_product<Multiplier, true>(
        sums.from_row(at.keys.begin),
        cpu::words_along_rows<Multiplier>(scores, at.keys.size(), tile, space_.score_words),
        cpu::words_along_columns<Multiplier>(by_query, tile, space_.width, space_.query_words),
        {at.keys.size(), space_.width, tile / per_word}, 1);
  }

  // The rows that fill the last tile are treated as the last position. Their results are never stored.
  Range seen_by(int64_t position) const {
    if (!options_.causal) {
      return {0, key_count_};
    }
    const int64_t end = std::min(position + 1, key_count_);
    return {options_.window > 0 ? std::max<int64_t>(0, end - options_.window) : 0, end};
  }

  // Calls `body` with each tile's queries and attention weights in the workspace. The weights have yet
  // to be multiplied by its second argument.
  template <class Body>
  void for_each_tile(const Body& body) const {
    for (int64_t query_head = query_heads_.begin; query_head < query_heads_.end; ++query_head) {
      for (Range rows{0, tile}; rows.begin < rows_.queries.size(); rows = {rows.end, rows.end + tile}) {
        const Tile at{query_head,
                      rows,
                      {seen_by(rows.begin).begin / tile * tile, round_up(seen_by(rows.end - 1).end, tile)}};
        head(qkv_, query_head).load(space_.queries, rows);
        against_keys(space_.weights, keys_, space_.queries, at, scale_);
        cap(at);
        if (options_.bias.defined()) {
          const float* bias = options_.bias.const_data_ptr<float>() + at.head * options_.bias.size(1);
          for_each_offset(at,
                          [&](int64_t index, int64_t offset) { space_.weights.data[index] += bias[offset]; });
        }
        mask(at);
        body(at, exponentiate(at.keys.size()));
      }
    }
  }

  void cap(const Tile& at) const {
    if (options_.soft_cap == 0) {
      return;
    }
    const SoftCap soft_cap(options_.soft_cap);
    float* scores = space_.weights.data;
    float* slopes = space_.cap_slopes;
    for_each_score(at.keys.size(), [=](int64_t key, int query) {
      const int64_t index = key * tile + query;
      scores[index] = soft_cap.applied_to(scores[index]);
      slopes[index] = soft_cap.slope_at(scores[index]);
    });
  }

  void cap_backward(const Tile& at) const {
    if (options_.soft_cap == 0) {
      return;
    }
    float* gradients = space_.weight_gradients.data;
    const float* slopes = space_.cap_slopes;
    for_each_score(at.keys.size(), [=](int64_t key, int query) {
      gradients[key * tile + query] *= slopes[key * tile + query];
    });
  }

  // Calls `body` with the index of each real score, and that of its bias among its head's.
  template <class Body>
  void for_each_offset(const Tile& at, const Body& body) const {
    const int64_t sequence = rows_.queries.size();
    const int64_t queries = std::min(tile, sequence - at.rows.begin);
    for (int64_t key = at.keys.begin; key < std::min(at.keys.end, sequence); ++key) {
      const int64_t index = (key - at.keys.begin) * tile;
      const int64_t offset = options_.bias.size(1) / 2 + key - at.rows.begin;
#pragma omp simd
      for (int64_t query = 0; query < queries; ++query) {
        body(index + query, offset - query);
      }
    }
  }

  // Only the keys at either end can be hidden from some of the queries.
  void mask(const Tile& at) const {
    std::array<int32_t, tile> firsts;
    std::array<int32_t, tile> ends;
    for (int query = 0; query < tile; ++query) {
      const Range seen = seen_by(at.rows.begin + query);
      firsts[query] = static_cast<int32_t>(seen.begin);
      ends[query] = static_cast<int32_t>(seen.end);
    }
    for (const Range keys : {Range{at.keys.begin, firsts.back()}, Range{ends.front(), at.keys.end}}) {
      float* scores = space_.weights.row(keys.begin - at.keys.begin);
      for_each_score(keys.size(), [&](int64_t row, int query) {
        const auto key = static_cast<int32_t>(keys.begin + row);
        const float score = scores[row * tile + query];
        const float from_first = key >= firsts[query] ? score : std::numeric_limits<float>::lowest();
        scores[row * tile + query] = key < ends[query] ? from_first : std::numeric_limits<float>::lowest();
      });
    }
  }

  // Gives one over each query's sum.
  ByQuery exponentiate(int64_t keys) const {
    float* scores = space_.weights.data;
    ByQuery largest = all_of(std::numeric_limits<float>::lowest());
    for_each_score(keys, [&](int64_t key, int query) {
      const float score = scores[key * tile + query];
      largest[query] = score > largest[query] ? score : largest[query];
    });
    ByQuery sums = all_of(0);
    for_each_score(keys, [&](int64_t key, int query) {
      sums[query] += scores[key * tile + query] = fast_exp(scores[key * tile + query] - largest[query]);
    });
    for (float& sum : sums) {
      sum = 1 / sum;
    }
    return sums;
  }

  // Turns the gradients of the dropped weights into those of the scores, and leaves the dropped weights.
  void softmax_backward(const Tile& at, const ByQuery& inverse_sums) const {
    float* weights = space_.weights.data;
    float* gradients = space_.weight_gradients.data;
    const bool drops = options_.dropout.rate > 0;
    if (drops) {
      // The mask is drawn once. Until the end, a weight's sign says whether it was kept.
      for_each_factor(at, [&](int64_t index, float factor) {
        gradients[index] *= factor;
        weights[index] = factor > 0 ? weights[index] : -weights[index];
      });
    }
    ByQuery means = all_of(0);
    for_each_score(at.keys.size(), [&](int64_t key, int query) {
      means[query] +=
          std::abs(weights[key * tile + query]) * inverse_sums[query] * gradients[key * tile + query];
    });
    const auto scale = static_cast<float>(1 / (1 - options_.dropout.rate));
    for_each_score(at.keys.size(), [&](int64_t key, int query) {
      const int64_t index = key * tile + query;
      const float weight = weights[index] * inverse_sums[query];
      gradients[index] = std::abs(weight) * (gradients[index] - means[query]);
      weights[index] = weight < 0 ? 0 : weight * scale;
    });
  }

  // Calls `body` with the index of each score, and its factor in dropout's mask.
  template <class Body>
  void for_each_factor(const Tile& at, const Body& body) const {
    const DropoutMask& dropout = options_.dropout;
    std::array<RandomKey, tile> keys;
    const auto [sample, start] = std::div(rows_.queries.begin, qkv_.size(1));
    for (int query = 0; query < tile; ++query) {
      keys[query] = dropout.row<float>(sample, at.head, start + at.rows.begin + query).key;
    }
    const DropoutMask::Row<float> any = dropout.row<float>(0, 0, 0);
    const auto first = static_cast<uint32_t>(any.first_column + at.keys.begin);
    for_each_score(at.keys.size(), [&](int64_t key, int query) {
      body(key * tile + query,
           keys[query].word(first + static_cast<uint32_t>(key)) >= any.threshold ? any.scale : 0.0F);
    });
  }

  const Tensor& qkv_;
  const Tensor& memory_;
  const AttentionOptions& options_;
  const Workspace& space_;
  int64_t sample_;
  SequenceRows rows_;
  int64_t length_;  // Of the keys, in whole tiles.
  Range query_heads_;
  int64_t key_head_;
  int64_t value_head_;
  int64_t key_count_;
  float scale_;
  Matrix keys_;
};

Workspace workspace(const Tensor& qkv, const AttentionOptions& options, float* memory = nullptr) {
  return {options.keys(qkv), options.head_size, options.soft_cap > 0,
          qkv.scalar_type() == at::kBFloat16 && cpu::multiplies_pairs(), memory};
}

// Each thread takes consecutive tasks, with an equal part of the scores.
template <class Body>
void for_each_group(const Tensor& qkv, const AttentionOptions& options, const Body& body) {
  const int64_t tasks = sequence_count(qkv, options) * options.kv_heads;
  std::vector<int64_t> scores_before{0};
  for (int64_t task = 0; task < tasks; ++task) {
    const SequenceRows rows(qkv, options, task / options.kv_heads);
    scores_before.push_back(scores_before.back() + rows.queries.size() * rows.keys.size());
  }
  const int threads = cpu::threads_for(tasks, scores_before.back() / tasks);
  const Tensor memory = at::empty({threads, workspace(qkv, options).floats}, at::kFloat);
  cpu::run_products(qkv, threads, [&]<class Target>(Target /*target*/, Share share) {
    const Workspace space = workspace(qkv, options, memory.data_ptr<float>() + share.index * memory.size(1));
    const Range mine = split(scores_before.back(), share);
    for (int64_t task = 0; task < tasks; ++task) {
      if (mine.contains((scores_before[task] + scores_before[task + 1]) / 2)) {
        body(HeadGroup<Target>(qkv, options, space, task));
      }
    }
  });
}

}  // namespace

Attention CpuKernels::attention(const Tensor& qkv, const AttentionOptions& options) const {
  const Tensor y = at::empty({qkv.size(0), qkv.size(1), options.heads * options.head_size}, qkv.options());
  for_each_group(qkv, options, [&](const auto& group) { group.forward(y); });
  return {y, [=](const Tensor& dy) {
            AttentionGradients gradients{at::empty_like(qkv)};
            if (options.memory.defined()) {
              gradients.memory = at::empty_like(options.memory);
            }
            if (options.trains_bias()) {
              gradients.bias = at::zeros({sequence_count(qkv, options), options.bias.numel()}, at::kFloat);
            }
            for_each_group(qkv, options, [&](const auto& group) { group.backward(dy, gradients); });
            if (options.trains_bias()) {
              gradients.bias = gradients.bias.sum(0).view(options.bias.sizes());
            }
            return gradients;
          }};
}

AttentionBytes CpuKernels::attention_bytes(const Tensor& qkv, const AttentionOptions& options) const {
  return {.scratch =
              at::get_num_threads() * workspace(qkv, options).floats * static_cast<int64_t>(sizeof(float))};
}

}  // namespace braid::kernels
