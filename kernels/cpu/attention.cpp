// Tiled attention. A thread takes one key/value head of one sample, and walks its queries a tile
// at a time against only the keys that they may see. Scores never leave the cache, and backward draws
// them and the dropout mask again, so forward saves nothing but its input.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/reductions.h"
#include "kernels/cpu/tile_product.h"

namespace braid {
namespace {

using at::Tensor;
using cpu::Matrix;
using cpu::tile;

// One thread's fp32 copies of a head, padded with zeros to whole tiles.
struct Workspace {
  Workspace(int64_t sequence, int64_t head_size, float* memory)
      : length(round_up(sequence, tile)), width(round_up(head_size, tile)) {
    const auto take = [&](int64_t rows, int64_t row_step) {
      const Matrix matrix{memory == nullptr ? nullptr : memory + floats, row_step};
      floats += rows * row_step;
      return matrix;
    };
    const int64_t long_step = length + 16;  // Rows a power of two apart would share cache sets.
    for (Matrix* matrix : {&keys, &values, &key_gradients, &value_gradients}) *matrix = take(length, width);
    for (Matrix* matrix : {&keys_by_feature, &values_by_feature}) *matrix = take(width, long_step);
    for (Matrix* matrix : {&queries, &incoming, &result}) *matrix = take(tile, width);
    for (Matrix* matrix : {&weights, &weight_gradients}) *matrix = take(tile, long_step);
  }

  int64_t length;
  int64_t width;
  int64_t floats = 0;
  Matrix keys, values, key_gradients, value_gradients, keys_by_feature, values_by_feature;
  Matrix queries, incoming, result, weights, weight_gradients;
};

// One head of one sample, inside a [samples, sequence, features] tensor.
template <class T>
class Head {
 public:
  Head(const Tensor& tensor, int64_t sample, int64_t head, int64_t size)
      : data_(static_cast<T*>(tensor.data_ptr()) + sample * tensor.stride(0) + head * size),
        step_(tensor.stride(1)),
        sequence_(tensor.size(1)),
        size_(size) {}

  // Positions past the sequence's end load as zeros.
  void load(Matrix to, Range positions, float scale = 1) const {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      float* out = to.row(position - positions.begin);
      if (position >= sequence_) {
        std::fill_n(out, size_, 0.0F);
        continue;
      }
      const T* in = data_ + position * step_;
#pragma omp simd
      for (int64_t i = 0; i < size_; ++i) out[i] = in[i] * scale;
    }
  }

  void load_transposed(Matrix to) const {
    for (int64_t start = 0; start < sequence_; start += 8) {
      const int64_t end = std::min(start + 8, sequence_);
      for (int64_t i = 0; i < size_; ++i) {
        for (int64_t position = start; position < end; ++position) {
          to.row(i)[position] = data_[position * step_ + i];
        }
      }
    }
  }

  void store(Matrix from, Range positions, float scale = 1) const {
    for (int64_t position = positions.begin; position < std::min(positions.end, sequence_); ++position) {
      const float* in = from.row(position - positions.begin);
      T* out = data_ + position * step_;
#pragma omp simd
      for (int64_t i = 0; i < size_; ++i) out[i] = in[i] * scale;
    }
  }

 private:
  T* data_;
  int64_t step_;
  int64_t sequence_;
  int64_t size_;
};

// The work on one key/value head of one sample.
template <class Target>
class HeadGroup {
 public:
  HeadGroup(const Tensor& qkv, const AttentionOptions& options, const Workspace& space, int64_t task)
      : qkv_(qkv),
        memory_(options.memory.defined() ? options.memory : qkv),
        options_(options),
        space_(space),
        sample_(task / options.kv_heads),
        query_heads_(split(options.heads,
                           {static_cast<int>(task % options.kv_heads), static_cast<int>(options.kv_heads)})),
        key_head_((options.memory.defined() ? 0 : options.heads) + task % options.kv_heads),
        value_head_(key_head_ + options.kv_heads),
        key_count_(options.key_counts.defined() ? options.key_counts.const_data_ptr<int64_t>()[sample_]
                                                : memory_.size(1)),
        scale_(static_cast<float>(options.scale())) {
    head(memory_, key_head_).load_transposed(space.keys_by_feature);
  }

  void forward(const Tensor& y) const {
    head(memory_, value_head_).load(space_.values, {0, space_.length});
    for_each_tile([&](const Tile& at) {
      drop(space_.weights, at);
      product<false>(space_.result, space_.weights, space_.values.from_row(at.keys.begin),
                     {tile, space_.width, at.keys.size()});
      head(y, at.head).store(space_.result, at.rows);
    });
  }

  // The bias's gradient is still by sample.
  void backward(const Tensor& dy, const AttentionGradients& gradients) const {
    const Range all{0, space_.length};
    head(memory_, key_head_).load(space_.keys, all);
    head(memory_, value_head_).load_transposed(space_.values_by_feature);
    for (const Matrix& sums : {space_.key_gradients, space_.value_gradients}) {
      std::fill_n(sums.data, space_.length * space_.width, 0.0F);
    }
    for_each_tile([&](const Tile& at) {
      const Matrix dscores = space_.weight_gradients;
      const auto [first, end] = at.keys;
      head(dy, at.head).load(space_.incoming, at.rows);
      product<false>(dscores, space_.incoming, space_.values_by_feature.from_column(first),
                     {tile, end - first, options_.head_size});
      drop(dscores, at);
      softmax_backward(end - first);
      if (gradients.bias.defined()) add_to_bias(gradients.bias, at);
      drop(space_.weights, at);
      product<true>(space_.value_gradients.from_row(first), space_.weights.transposed(), space_.incoming,
                    {end - first, space_.width, tile});
      product<true>(space_.key_gradients.from_row(first), dscores.transposed(), space_.queries,
                    {end - first, space_.width, tile});
      product<false>(space_.result, dscores, space_.keys.from_row(first), {tile, space_.width, end - first});
      head(gradients.qkv, at.head).store(space_.result, at.rows, scale_);
    });
    const Tensor& dmemory = gradients.memory.defined() ? gradients.memory : gradients.qkv;
    head(dmemory, key_head_).store(space_.key_gradients, all);
    head(dmemory, value_head_).store(space_.value_gradients, all);
  }

 private:
  // Some queries of one head, and the whole tiles of keys that they may see. Its scores start at column 0.
  struct Tile {
    int64_t head;
    Range rows;
    Range keys;
  };

  Head<typename Target::Element> head(const Tensor& tensor, int64_t index) const {
    return {tensor, sample_, index, options_.head_size};
  }

  template <bool Accumulate>
  static void product(Matrix c, Matrix a, Matrix b, cpu::Extent extent) {
    cpu::tile_product<Target::lanes, Accumulate>(c, a, b, extent);
  }

  // The rows that fill the last tile are treated as the last position. Their results are never stored.
  Range seen_by(int64_t position) const {
    if (!options_.causal) return {0, key_count_};
    const int64_t end = std::min(position + 1, key_count_);
    return {options_.window > 0 ? std::max<int64_t>(0, end - options_.window) : 0, end};
  }

  // Where a head's bias for key 0 lies, as seen from `position`.
  int64_t bias_start(int64_t row, int64_t position) const {
    return row * options_.bias.size(1) + std::max<int64_t>(0, qkv_.size(1) - 1 - position);
  }

  // Calls `body` with each tile's scaled queries and attention weights in the workspace.
  template <class Body>
  void for_each_tile(const Body& body) const {
    for (int64_t query_head = query_heads_.begin; query_head < query_heads_.end; ++query_head) {
      for (Range rows{0, tile}; rows.begin < qkv_.size(1); rows = {rows.end, rows.end + tile}) {
        const Tile at{query_head,
                      rows,
                      {seen_by(rows.begin).begin / tile * tile, round_up(seen_by(rows.end - 1).end, tile)}};
        head(qkv_, query_head).load(space_.queries, rows, scale_);
        product<false>(space_.weights, space_.queries, space_.keys_by_feature.from_column(at.keys.begin),
                       {tile, at.keys.size(), options_.head_size});
        softmax(at);
        body(at);
      }
    }
  }

  void softmax(const Tile& at) const {
    const int64_t width = at.keys.size();
    for (int64_t position = at.rows.begin; position < at.rows.end; ++position) {
      float* row = space_.weights.row(position - at.rows.begin);
      const auto [first, end] = seen_by(position);
      if (options_.bias.defined()) {
        const float* bias = options_.bias.const_data_ptr<float>() + bias_start(at.head, position);
        for (int64_t key = first; key < end; ++key) row[key - at.keys.begin] += bias[key];
      }
      std::fill(row, row + first - at.keys.begin, std::numeric_limits<float>::lowest());
      std::fill(row + end - at.keys.begin, row + width, std::numeric_limits<float>::lowest());
      const float largest = cpu::max_over(width, [=](int64_t i) { return row[i]; });
      const float inverse =
          1 / cpu::sum_over(width, [=](int64_t i) { return row[i] = fast_exp(row[i] - largest); });
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) row[i] *= inverse;
    }
  }

  void softmax_backward(int64_t width) const {
    for (int64_t row = 0; row < tile; ++row) {
      const float* weight = space_.weights.row(row);
      float* gradient = space_.weight_gradients.row(row);
      const float mean = cpu::sum_over(width, [=](int64_t i) { return weight[i] * gradient[i]; });
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) gradient[i] = weight[i] * (gradient[i] - mean);
    }
  }

  void add_to_bias(const Tensor& dbias, const Tile& at) const {
    for (int64_t position = at.rows.begin; position < at.rows.end; ++position) {
      const float* row = space_.weight_gradients.row(position - at.rows.begin);
      float* sums = dbias.data_ptr<float>() + bias_start(sample_ * options_.heads + at.head, position);
      const auto [first, end] = seen_by(position);
      for (int64_t key = first; key < end; ++key) sums[key] += row[key - at.keys.begin];
    }
  }

  void drop(Matrix matrix, const Tile& at) const {
    if (options_.dropout.rate == 0) return;
    const int64_t first = at.keys.begin;
    const int64_t width = at.keys.size();
    for (int64_t position = at.rows.begin; position < at.rows.end; ++position) {
      const auto kept = options_.dropout.row<float>(sample_, at.head, position);
      float* row = matrix.row(position - at.rows.begin);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) row[i] *= kept[first + i];
    }
  }

  const Tensor& qkv_;
  const Tensor& memory_;
  const AttentionOptions& options_;
  const Workspace& space_;
  int64_t sample_;
  Range query_heads_;
  int64_t key_head_;
  int64_t value_head_;
  int64_t key_count_;
  float scale_;
};

int64_t workspace_floats(const Tensor& qkv, const AttentionOptions& options) {
  return Workspace(options.keys(qkv), options.head_size, nullptr).floats;
}

template <class Body>
void for_each_group(const Tensor& qkv, const AttentionOptions& options, const Body& body) {
  const int64_t tasks = qkv.size(0) * options.kv_heads;
  const int threads = cpu::threads_for(tasks, qkv.size(1) * options.keys(qkv));
  const Tensor memory = at::zeros({threads, workspace_floats(qkv, options)}, at::kFloat);
  cpu::run(qkv, threads, [&]<class Target>(Target /*target*/, Share share) {
    const Workspace space(options.keys(qkv), options.head_size,
                          memory.data_ptr<float>() + share.index * memory.size(1));
    const Range mine = split(tasks, share);
    for (int64_t task = mine.begin; task < mine.end; ++task) {
      body(HeadGroup<Target>(qkv, options, space, task));
    }
  });
}

}  // namespace

Attention CpuKernels::attention(const Tensor& qkv, const AttentionOptions& options) const {
  const Tensor y = at::empty({qkv.size(0), qkv.size(1), options.heads * options.head_size}, qkv.options());
  for_each_group(qkv, options, [&](const auto& group) { group.forward(y); });
  return {y, [=](const Tensor& dy) {
            AttentionGradients gradients{at::empty_like(qkv)};
            if (options.memory.defined()) gradients.memory = at::empty_like(options.memory);
            if (options.bias.defined()) {
              gradients.bias = at::zeros({qkv.size(0), options.bias.numel()}, at::kFloat);
            }
            for_each_group(qkv, options, [&](const auto& group) { group.backward(dy, gradients); });
            if (options.bias.defined()) gradients.bias = gradients.bias.sum(0).view(options.bias.sizes());
            return gradients;
          }};
}

AttentionBytes CpuKernels::attention_bytes(const Tensor& qkv, const AttentionOptions& options) const {
  return {.scratch =
              at::get_num_threads() * workspace_floats(qkv, options) * static_cast<int64_t>(sizeof(float))};
}

}  // namespace braid
