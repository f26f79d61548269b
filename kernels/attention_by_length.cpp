#include "kernels/attention_by_length.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

namespace braid::kernels {
namespace {

using at::Tensor;

// Consecutive sequences of one length, which are viewed as samples.
struct EqualSequences {
  int64_t count = 0;
  Range queries;  // Of the first.
  Range keys;

  Tensor queries_in(const Tensor& row) const { return samples_in(row, queries); }
  Tensor keys_in(const Tensor& row) const { return row.defined() ? samples_in(row, keys) : row; }
  Tensor distances_in(const Tensor& bias) const {
    return bias.narrow(1, (bias.size(1) + 1) / 2 - keys.size(), 2 * keys.size() - 1);
  }

  AttentionOptions options_from(AttentionOptions options) const {
    options.sequences = options.memory_sequences = nullptr;
    options.memory = keys_in(options.memory);
    if (options.bias.defined()) {
      options.bias = distances_in(options.bias).contiguous();
    }
    options.dropout.first_position = queries.begin;
    options.dropout.sample_stride = queries.size();
    return options;
  }

 private:
  Tensor samples_in(const Tensor& row, Range first) const {
    return row.narrow(1, first.begin, count * first.size()).view({count, first.size(), row.size(2)});
  }
};

std::vector<EqualSequences> equal_sequences(const AttentionOptions& options) {
  std::vector<EqualSequences> runs;
  for (int64_t index = 0; index < options.sequences->count(); ++index) {
    const Range queries = (*options.sequences)[index];
    const Range keys = options.key_sequences()[index];
    if (runs.empty() || runs.back().queries.size() != queries.size() ||
        runs.back().keys.size() != keys.size()) {
      runs.push_back({.queries = queries, .keys = keys});
    }
    ++runs.back().count;
  }
  return runs;
}

}  // namespace

Attention attention_by_length(const Kernels& kernels, const Tensor& qkv, const AttentionOptions& options) {
  const Tensor y = qkv.new_empty({1, qkv.size(1), options.heads * options.head_size});
  std::vector<std::pair<EqualSequences, decltype(Attention::backward)>> runs;
  for (const EqualSequences& run : equal_sequences(options)) {
    const Attention part = kernels.attention(run.queries_in(qkv), run.options_from(options));
    run.queries_in(y).copy_(part.output);
    runs.emplace_back(run, part.backward);
  }
  return {y, [=](const Tensor& dy) {
            AttentionGradients all{
                .qkv = at::empty_like(qkv),
                .memory = options.memory.defined() ? at::empty_like(options.memory) : Tensor(),
                .bias = options.trains_bias() ? at::zeros_like(options.bias) : Tensor()};
            for (const auto& [run, backward] : runs) {
              const AttentionGradients part = backward(run.queries_in(dy));
              run.queries_in(all.qkv).copy_(part.qkv);
              if (all.memory.defined()) {
                run.keys_in(all.memory).copy_(part.memory);
              }
              if (all.bias.defined()) {
                run.distances_in(all.bias).add_(part.bias);
              }
            }
            return all;
          }};
}

// Each run's results exist beside the whole row's, and a fused kernel saves its own output.
AttentionBytes attention_bytes_by_length(const Kernels& kernels, const Tensor& qkv,
                                         const AttentionOptions& options) {
  AttentionBytes total;
  for (const EqualSequences& run : equal_sequences(options)) {
    const AttentionBytes part = kernels.attention_bytes(run.queries_in(qkv), run.options_from(options));
    total.saved += part.saved;
    total.scratch += part.scratch;
  }
  if (total.saved > 0) {
    total.saved += qkv.size(1) * options.heads * options.head_size * qkv.element_size();
  }
  total.scratch += static_cast<int64_t>(qkv.nbytes());
  return total;
}

}  // namespace braid::kernels
