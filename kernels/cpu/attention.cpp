// Tiled attention. A thread takes one key/value head of one sequence, and walks its queries a tile at a time
// against only the keys that they may see. Backward computes the scores and draws the dropout mask again, so
// forward saves nothing but its input.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/cpu/amx.h"
#include "kernels/cpu/attention_softmax.h"
#include "kernels/cpu/attention_tasks.h"
#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {
namespace {

using at::Tensor;
using cpu::AttentionWorkspace;
using cpu::HeadGroup;
using cpu::Matrix;
using cpu::ScoreBlock;
using cpu::tile;

// A thread's products, which go to AMX where there is one.
template <class Multiplier, class Amx = cpu::Amx>
class TileProducts {
 public:
  TileProducts() {
    if constexpr (has_pairs) {
      if (uses_amx_) {
        Amx::configure();
      }
    }
  }
  TileProducts(const TileProducts&) = delete;
  TileProducts& operator=(const TileProducts&) = delete;
  ~TileProducts() {
    if constexpr (has_pairs) {
      if (uses_amx_) {
        Amx::release();
      }
    }
  }

  // The operands are padded with zeros to a depth of whole tiles.
  template <bool Accumulate>
  void multiply(Matrix c, Matrix a, Matrix b, cpu::Extent extent) const {
    if constexpr (has_pairs) {
      if (uses_amx_) {
        extent.depth = round_up(extent.depth, cpu::amx_side);
        return cpu::amx_product<Amx, Accumulate>(c, a, b, extent);
      }
    }
    cpu::tile_product<Multiplier, Accumulate>(c, a, b, extent);
  }

 private:
  static constexpr bool has_pairs = Multiplier::per_word == 2;

  bool uses_amx_ = cpu::multiplies_tiles();
};

// The work on a group of heads, or on every few of its tiles if several threads share it.
template <class Target>
class GroupAttention {
 public:
  GroupAttention(const Tensor& qkv, const AttentionOptions& options, const HeadGroup& group, Share part,
                 const AttentionWorkspace& space)
      : qkv_(qkv),
        options_(options),
        group_(group),
        part_(part),
        space_(space),
        length_(round_up(group.keys.size(), tile)),
        span_(cpu::span_for(group.keys.size(), per_word)) {
    const Tensor& memory = options.memory.defined() ? options.memory : qkv;
    cpu::Head<Target>(memory, group.keys, group.key_head, options.head_size).read(space.keys, {0, length_});
    cpu::Head<Target>(memory, group.keys, group.value_head, options.head_size)
        .read(space.values, {0, length_});
  }

  void forward(const Tensor& y) const {
    const Matrix values = by_keys(space_.values);
    for_each_tile([&](int64_t head, Range positions, Softmax& softmax) {
      const Matrix queries = by_features(space_.queries);
      for_each_block(softmax, /*keeps=*/false, [&](const ScoreBlock& block) {
        against_keys(block.weights, space_.keys, queries, block);
        rescale_result(softmax.exponentiate(block));
        softmax.drop(block);
        add_over_keys(block.weights, values, block);
      });
      head_of(y, head).write(space_.result, positions,
                             [&](int64_t query) { return softmax.inverse_sum(query); });
    });
  }

  // It leaves the sums for the keys and values in the workspace. `bias_sums` are this thread's, or null.
  void backward(const Tensor& dy, const Tensor& dqkv, float* bias_sums) const {
    for (const Matrix& sums : {space_.key_gradients, space_.value_gradients}) {
      std::fill_n(sums.data, length_ * space_.width, 0.0F);
    }
    const Matrix keys = by_keys(space_.keys);
    for_each_tile([&](int64_t head, Range positions, Softmax& softmax) {
      head_of(dy, head).read(space_.incoming.rows, positions);
      const Matrix query_features = by_features(space_.queries);
      const Matrix incoming_features = by_features(space_.incoming);
      for_each_block(softmax, /*keeps=*/true, [&](const ScoreBlock& block) {
        against_keys(block.weights, space_.keys, query_features, block);
        softmax.exponentiate(block);
        against_keys(block.gradients, space_.values, incoming_features, block);
        softmax.add_gradients(block);
      });
      const Matrix queries = by_queries(space_.queries);
      const Matrix incoming = by_queries(space_.incoming);
      for_each_block(softmax, /*keeps=*/true, [&](const ScoreBlock& block) {
        softmax.backward(block, bias_sums != nullptr ? bias_sums + head * options_.bias.size(1) : nullptr);
        add_over_queries(space_.value_gradients, block.weights, incoming, block);
        add_over_queries(space_.key_gradients, block.gradients, queries, block);
        add_over_keys(block.gradients, keys, block);
      });
      head_of(dqkv, head)
          .write(space_.result, positions,
                 [scale = static_cast<float>(options_.scale())](int64_t /*query*/) { return scale; });
    });
  }

 private:
  using Multiplier = typename Target::Multiplier;
  using Softmax = cpu::TileSoftmax<Target>;
  using TileWords = AttentionWorkspace::TileWords;
  static constexpr int per_word = Multiplier::per_word;

  cpu::Head<Target> head_of(const Tensor& tensor, int64_t head) const {
    return {tensor, group_.queries, head, options_.head_size};
  }

  // Calls `body` with each tile's queries in the workspace, and a result of zeros.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const int64_t tiles = ceil_div(group_.queries.size(), span_);
    for (int64_t index = part_.index; index < group_.query_heads.size() * tiles; index += part_.parts) {
      const int64_t head = group_.query_heads.begin + index / tiles;
      const Range positions{index % tiles * span_, (index % tiles + 1) * span_};
      head_of(qkv_, head).read(space_.queries.rows, positions);
      std::fill_n(space_.result.data, span_ * space_.width, 0.0F);
      Softmax softmax(options_, group_, head, positions, qkv_.size(1));
      body(head, positions, softmax);
    }
  }

  // Unless it `keeps` them for a second pass, all the blocks reuse one's memory.
  template <class Body>
  void for_each_block(const Softmax& softmax, bool keeps, const Body& body) const {
    const Range keys = softmax.keys();
    const int64_t size = cpu::block_scores / span_;
    for (int64_t first = keys.begin; first < keys.end; first += size) {
      const int64_t number = keeps ? (first - keys.begin) / size : 0;
      const int64_t offset = number * cpu::block_scores;
      body(ScoreBlock{.keys = {first, std::min(keys.end, first + size)},
                      .weights = space_.weights + offset,
                      .gradients = space_.weight_gradients + offset,
                      .cap_slopes = space_.cap_slopes + (options_.soft_cap > 0 ? offset : 0),
                      .largest = space_.largest_by_block + number * span_});
    }
  }

  // These three give right operands, for a sum over the keys, the queries or the features.
  Matrix by_keys(Matrix rows) const {
    return cpu::regrouped_along_columns<Multiplier>(rows, length_, space_.width, space_.by_key);
  }
  Matrix by_queries(const TileWords& words) const {
    return cpu::regrouped_along_columns<Multiplier>(words.rows, span_, space_.width, words.by_query);
  }
  Matrix by_features(const TileWords& words) const {
    const Matrix turned{words.by_feature, span_};
    for (int64_t word = 0; word < words.rows.row_step; word += 4) {
      for (int64_t query = 0; query < span_; query += 4) {
        cpu::transpose_four(turned.from_row(word).from_column(query),
                            words.rows.from_row(query).from_column(word));
      }
    }
    return turned;
  }

  // The dot product of each of the block's `rows` with each query's features.
  void against_keys(float* scores, Matrix rows, Matrix features, const ScoreBlock& block) const {
    products_.template multiply<false>(
        {scores, span_}, rows.from_row(block.keys.begin), features,
        {block.keys.size(), span_, round_up(ceil_div(options_.head_size, per_word), 2)});
  }

  // Adds to each query's result the block's `rows`, weighted by its scores.
  void add_over_keys(float* scores, Matrix rows, const ScoreBlock& block) const {
    const Matrix words =
        cpu::words_along_columns<Multiplier>({scores, span_}, block.keys.size(), span_, space_.score_words);
    products_.template multiply<true>(space_.result, words.transposed(),
                                      rows.from_row(block.keys.begin / per_word),
                                      {span_, space_.width, block.keys.size() / per_word});
  }

  // Adds to each key's sums the queries' `rows`, weighted by its scores.
  void add_over_queries(Matrix sums, float* scores, Matrix rows, const ScoreBlock& block) const {
    const Matrix words =
        cpu::words_along_rows<Multiplier>({scores, span_}, block.keys.size(), span_, space_.score_words);
    products_.template multiply<true>(sums.from_row(block.keys.begin), words, rows,
                                      {block.keys.size(), space_.width, span_ / per_word});
  }

  // After the first few blocks, a query's largest score seldom grows. In the first, its factor is zero.
  void rescale_result(const cpu::ByQuery& factors) const {
    for (int64_t query = 0; query < span_; ++query) {
      if (const float factor = factors[query]; factor != 1) {
        float* row = space_.result.row(query);
        cpu::for_each(Target(), space_.width, [=](auto at) { store(row, at, load(row, at) * factor); });
      }
    }
  }

  const Tensor& qkv_;
  const AttentionOptions& options_;
  const HeadGroup& group_;
  Share part_;
  const AttentionWorkspace& space_;
  int64_t length_;  // Of the keys, in whole tiles.
  int64_t span_;
  TileProducts<Multiplier> products_;
};

AttentionWorkspace workspace(const Tensor& qkv, const AttentionOptions& options, float* memory = nullptr) {
  return {options.keys(qkv), options, qkv.scalar_type() == at::kBFloat16 && cpu::multiplies_pairs() ? 2 : 1,
          memory};
}

// One pass over all the groups of heads.
class AttentionThreads {
 public:
  AttentionThreads(const Tensor& qkv, const AttentionOptions& options) : qkv_(qkv), options_(options) {
    std::vector<int64_t> scores;
    for (int64_t index = 0; index < HeadGroup::count(qkv, options); ++index) {
      const HeadGroup& group = groups_.emplace_back(qkv, options, index);
      scores.push_back(group.query_heads.size() * group.queries.size() * group.keys.size());
    }
    tasks_ = cpu::attention_tasks(scores, cpu::threads_for(std::reduce(scores.begin(), scores.end()), 1));
    for (const auto& own : tasks_) {
      splits_groups_ |= own.back().part.parts > 1;
    }
    memory_ = at::empty({std::ssize(tasks_), workspace(qkv, options).floats}, at::kFloat);
  }

  void forward(const Tensor& y) const {
    for_each_part([&](auto target, const HeadGroup& group, Share part, int thread) {
      GroupAttention<decltype(target)>(qkv_, options_, group, part, space_of(thread)).forward(y);
    });
  }

  AttentionGradients backward(const Tensor& dy) const {
    AttentionGradients gradients{at::empty_like(qkv_)};
    if (options_.memory.defined()) {
      gradients.memory = at::empty_like(options_.memory);
    }
    if (options_.trains_bias()) {
      gradients.bias = at::zeros({std::ssize(tasks_), options_.bias.numel()}, at::kFloat);
    }
    const auto finish = [&](auto target, const HeadGroup& group, Share part, int thread) {
      write_key_gradients(target, gradients.memory.defined() ? gradients.memory : gradients.qkv, group, part,
                          thread - part.index);
    };
    for_each_part([&](auto target, const HeadGroup& group, Share part, int thread) {
      float* bias_sums = options_.trains_bias()
                             ? gradients.bias.data_ptr<float>() + thread * options_.bias.numel()
                             : nullptr;
      GroupAttention<decltype(target)>(qkv_, options_, group, part, space_of(thread))
          .backward(dy, gradients.qkv, bias_sums);
      if (part.parts == 1) {
        finish(target, group, part, thread);
      }
    });
    if (splits_groups_) {
      for_each_part([&](auto target, const HeadGroup& group, Share part, int thread) {
        if (part.parts > 1) {
          finish(target, group, part, thread);
        }
      });
    }
    if (options_.trains_bias()) {
      gradients.bias = gradients.bias.sum(0).view(options_.bias.sizes());
    }
    return gradients;
  }

 private:
  AttentionWorkspace space_of(int thread) const {
    return workspace(qkv_, options_, memory_.data_ptr<float>() + thread * memory_.size(1));
  }

  // Calls `body(target, group, part, thread)`.
  template <class Body>
  void for_each_part(const Body& body) const {
    cpu::run(qkv_, static_cast<int>(tasks_.size()), [&](auto target, Share share) {
      for (const auto& [group, part] : tasks_[share.index]) {
        body(target, groups_[group], part, share.index);
      }
    });
  }

  // For one part of the keys, from the sums of all the group's threads.
  template <class Target>
  void write_key_gradients(Target target, const Tensor& gradient, const HeadGroup& group, Share part,
                           int first_thread) const {
    const Range keys = split(group.keys.size(), part);
    const auto write = [&](Matrix AttentionWorkspace::* sums, int64_t head, float scale) {
      const Matrix total = (space_of(first_thread).*sums).from_row(keys.begin);
      for (int other = 1; other < part.parts; ++other) {
        const float* terms = (space_of(first_thread + other).*sums).row(keys.begin);
        cpu::for_each(target, keys.size() * total.row_step,
                      [=](auto at) { store(total.data, at, load(total.data, at) + load(terms, at)); });
      }
      cpu::Head<Target>(gradient, group.keys, head, options_.head_size)
          .write(total, keys, [=](int64_t /*key*/) { return scale; });
    };
    write(&AttentionWorkspace::key_gradients, group.key_head, static_cast<float>(options_.scale()));
    write(&AttentionWorkspace::value_gradients, group.value_head, 1);
  }

  const Tensor& qkv_;
  const AttentionOptions& options_;
  std::vector<HeadGroup> groups_;
  std::vector<std::vector<cpu::AttentionTask>> tasks_;  // By thread.
  bool splits_groups_ = false;
  Tensor memory_;
};

}  // namespace

Attention CpuKernels::attention(const Tensor& qkv, const AttentionOptions& options) const {
  const Tensor y = at::empty({qkv.size(0), qkv.size(1), options.heads * options.head_size}, qkv.options());
  AttentionThreads(qkv, options).forward(y);
  return {y, [=](const Tensor& dy) { return AttentionThreads(qkv, options).backward(dy); }};
}

AttentionBytes CpuKernels::attention_bytes(const Tensor& qkv, const AttentionOptions& options) const {
  const int64_t floats = workspace(qkv, options).floats + (options.trains_bias() ? options.bias.numel() : 0);
  return {.scratch = at::get_num_threads() * floats * static_cast<int64_t>(sizeof(float))};
}

}  // namespace braid::kernels
