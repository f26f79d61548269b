// The tuned attention of the device under test, against LibTorch's plain operations run in fp64 on the CPU.
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include "kernels/tuned.h"

namespace braid::kernels {
namespace {

using at::Tensor;

TEST_P(TunedKernels, Attend) {
  for (const auto& [sequence, heads, kv_heads, size] :
       {std::tuple(1, 1, 1, 1), {31, 3, 3, 7}, {64, 2, 1, 64}, {131, 6, 2, 40}, {33, 2, 2, 16}}) {
    for (const double rate : {0.0, 0.2}) {
      // A GPU's fused attention rounds its weights and their gradients too, and draws a mask of its own.
      const bool fused = tested_device().is_gpu() && size % 8 == 0;
      if (fused && rate > 0 && precision() != Precision::fp32) {
        continue;
      }
      const AttentionOptions options{heads, kv_heads, size, {rate, RandomKey(2), 3, 5}};
      const Tensor qkv = random({2, sequence, static_cast<int64_t>(heads + 2 * kv_heads) * size});
      const Tensor dy = random({2, sequence, static_cast<int64_t>(heads) * size});
      const Attention actual = tuned().attention(qkv, options);
      const Attention expected = plain.attention(exact(qkv), options);
      expect_close(actual.output, expected.output, fused ? 3 : 1);
      expect_close(actual.backward(dy).qkv, expected.backward(exact(dy)).qkv, fused ? 3 : 1);
    }
  }
}

TEST_P(TunedKernels, AttendThroughWindowsPaddingBiasesAndMemory) {
  struct Form {
    bool causal;
    int64_t window;
    bool has_bias;
    int64_t memory;
  };
  constexpr int64_t queries = 75;
  for (const Form form : {Form{true, 35, false, 0},
                          {true, 1, true, 0},
                          {false, 0, true, 0},
                          {false, 0, false, 0},
                          {false, 0, false, 101},
                          {false, 0, false, 9}}) {
    for (const int64_t size : {7, 16}) {
      SCOPED_TRACE(fmt::format("causal {}, window {}, memory {}, size {}", form.causal, form.window,
                               form.memory, size));
      const bool fused = tested_device().is_gpu() && size % 8 == 0;
      AttentionOptions options{
          4, 2, size, {fused ? 0 : 0.2, RandomKey(2), 3, 5}, form.causal, form.window, /*scales=*/size > 7};
      AttentionOptions reference = options;
      const Tensor qkv = random({2, queries, (form.memory > 0 ? 4 : 8) * size});
      const Tensor dy = random({2, queries, 4 * size});
      if (form.memory > 0) {
        reference.memory = exact(options.memory = random({2, form.memory, 4 * size}));
      }
      if (form.has_bias) {
        reference.bias = exact(options.bias = placed(at::randn({4, 2 * queries - 1})));
      }
      if (!form.causal) {
        options.key_counts = placed(reference.key_counts = at::tensor({int64_t{5}, options.keys(qkv)}));
      }
      const Attention actual = tuned().attention(qkv, options);
      const Attention expected = plain.attention(exact(qkv), reference);
      expect_close(actual.output, expected.output, fused ? 3 : 1);
      const AttentionGradients found = actual.backward(dy);
      const AttentionGradients wanted = expected.backward(exact(dy));
      expect_close(found.qkv, wanted.qkv, fused ? 3 : 1);
      if (form.memory > 0) {
        expect_close(found.memory, wanted.memory, fused ? 3 : 1);
      }
      if (form.has_bias && form.window == 0) {
        expect_close(found.bias.to(qkv.scalar_type()), wanted.bias, fused ? 3 : 1);
      }
    }
  }
}

// A CPU takes these keys in many blocks, and its threads share the one key/value head.
TEST_P(TunedKernels, AttendAlongALongSequence) {
  if (tested_device().is_gpu()) {
    GTEST_SKIP() << "RealShapes.Attend has a GPU's long sequences";
  }
  constexpr int64_t length = 1059;
  const AttentionOptions causal{.heads = 1, .kv_heads = 1, .head_size = 64};
  const AttentionOptions windowed{.heads = 2,
                                  .kv_heads = 1,
                                  .head_size = 9,
                                  .dropout = {0.2, RandomKey(2)},
                                  .window = 200,
                                  .soft_cap = 2};
  AttentionOptions biased{.heads = 1, .kv_heads = 1, .head_size = 16, .causal = false, .multiplier = -1};
  biased.bias = at::randn({1, 2 * length - 1});
  for (const AttentionOptions& options : {causal, windowed, biased}) {
    SCOPED_TRACE(fmt::format("size {}", options.head_size));
    AttentionOptions reference = options;
    reference.bias = exact(options.bias);
    const Tensor qkv = random({1, length, (options.heads + 2) * options.head_size});
    const Tensor dy = random({1, length, options.heads * options.head_size});
    const Attention actual = tuned().attention(qkv, options);
    const Attention expected = plain.attention(exact(qkv), reference);
    expect_close(actual.output, expected.output);
    const AttentionGradients found = actual.backward(dy);
    const AttentionGradients wanted = expected.backward(exact(dy));
    expect_close(found.qkv, wanted.qkv);
    if (options.bias.defined()) {
      expect_close(found.bias.to(qkv.scalar_type()), wanted.bias);
    }
  }
}

Sequences packed_sequences(const std::vector<int64_t>& lengths) {
  Sequences sequences;
  for (const int64_t length : lengths) {
    sequences.append(length);
  }
  sequences.device_starts = placed(at::tensor(sequences.starts).to(at::kInt));
  return sequences;
}

TEST_P(TunedKernels, AttendWithinEachOfPackedSequences) {
  // The reference takes each sequence as a sample of its own, so it shares no code for packing with the
  // kernel.
  const auto expect_packed_attention = [](AttentionOptions options, bool has_memory, bool has_bias) {
    const Sequences queries = packed_sequences({33, 1, 75, 7, 7, 32});
    const Sequences keys = has_memory ? packed_sequences({5, 40, 1, 90, 90, 64}) : queries;
    std::vector<int32_t> origins;
    for (int index = 0; index < queries.count(); ++index) {
      for (int position = 0; position < queries[index].size(); ++position) {
        origins.insert(origins.end(), {20 - 3 * index, position});
      }
    }
    const Tensor placed_origins = placed(at::tensor(origins));
    const Tensor qkv = random({1, queries.tokens(), (has_memory ? 4 : 8) * options.head_size});
    const Tensor dy = random({1, queries.tokens(), 4 * options.head_size});
    AttentionOptions alone = options;
    options.sequences = &queries;
    options.memory_sequences = &keys;
    options.memory = has_memory ? random({1, keys.tokens(), 4 * options.head_size}) : Tensor();
    options.bias = has_bias ? placed(at::randn({4, 2 * queries.longest - 1})) : Tensor();
    options.dropout.origins = placed_origins.const_data_ptr<int32_t>();
    options.dropout.origin_count = queries.tokens();
    const Attention actual = tuned().attention(qkv, options);
    const AttentionGradients found = actual.backward(dy);

    std::vector<Tensor> outputs, dqkv, dmemory;
    const Tensor dbias = has_bias ? exact(options.bias).mul(0) : Tensor();
    for (int index = 0; index < queries.count(); ++index) {
      const auto part = [](const Tensor& row, Range range) {
        return exact(row).slice(1, range.begin, range.end);
      };
      const Range distances{queries.longest - queries[index].size(),
                            queries.longest + queries[index].size() - 1};
      alone.dropout.first_sample = 20 - 3 * index;
      alone.memory = has_memory ? part(options.memory, keys[index]) : Tensor();
      alone.bias = has_bias ? part(options.bias, distances) : Tensor();
      const Attention one = plain.attention(part(qkv, queries[index]), alone);
      const AttentionGradients gradients = one.backward(part(dy, queries[index]));
      outputs.push_back(one.output);
      dqkv.push_back(gradients.qkv);
      dmemory.push_back(gradients.memory);
      if (has_bias) {
        dbias.slice(1, distances.begin, distances.end).add_(gradients.bias);
      }
    }
    const double slack = tested_device().is_gpu() ? 3 : 1;
    expect_close(actual.output, at::cat(outputs, 1), slack);
    expect_close(found.qkv, at::cat(dqkv, 1), slack);
    if (has_memory) {
      expect_close(found.memory, at::cat(dmemory, 1), slack);
    }
    if (has_bias) {
      expect_close(found.bias.to(qkv.scalar_type()), dbias, slack);
    }
  };
  for (const int64_t size : {7, 16}) {
    SCOPED_TRACE(fmt::format("size {}", size));
    const bool fused = tested_device().is_gpu() && size % 8 == 0;
    AttentionOptions options{4, 2, size, {.rate = fused ? 0 : 0.2, .key = RandomKey(2), .first_head = 5}};
    expect_packed_attention(options, /*has_memory=*/false, /*has_bias=*/false);
    expect_packed_attention(options, /*has_memory=*/false, /*has_bias=*/true);
    options.window = 20;
    expect_packed_attention(options, /*has_memory=*/false, /*has_bias=*/false);
    options.window = 0;
    options.causal = false;
    expect_packed_attention(options, /*has_memory=*/false, /*has_bias=*/false);
    expect_packed_attention(options, /*has_memory=*/true, /*has_bias=*/false);
  }
}

TEST_P(TunedKernels, AttendWithCappedScores) {
  // Most scores lie near the first cap, and far below the second.
  for (const auto& [cap, window, size] :
       {std::tuple<double, int64_t, int64_t>(1.5, 0, 16), {1.5, 20, 7}, {50, 0, 16}}) {
    const AttentionOptions options{.heads = 4,
                                   .kv_heads = 2,
                                   .head_size = size,
                                   .dropout = {window > 0 ? 0.2 : 0, RandomKey(2)},
                                   .window = window,
                                   .scales = false,
                                   .multiplier = 0.3,
                                   .soft_cap = cap};
    const Tensor qkv = random({2, 75, 8 * size});
    const Tensor dy = random({2, 75, 4 * size});
    const Attention actual = tuned().attention(qkv, options);
    const Attention expected = plain.attention(exact(qkv), options);
    expect_close(actual.output, expected.output);
    expect_close(actual.backward(dy).qkv, expected.backward(exact(dy)).qkv);
  }
}

TEST_P(TunedKernels, DrawAttentionsMaskFromItsKeyInBothPasses) {
  AttentionOptions options{2, 2, 16, {0.3, RandomKey(2)}};
  const Tensor qkv = random({2, 48, 96});
  const Attention first = tuned().attention(qkv, options);
  const Tensor y = exact(first.output);
  EXPECT_EQ(error_of(tuned().attention(qkv, options).output, y), 0);
  options.dropout.first_sample = 2;
  EXPECT_GT(error_of(tuned().attention(qkv, options).output, y), 0.3);
  // The output is linear in the values, so this holds only if backward has the same mask.
  const Tensor dvalues = exact(first.backward(first.output).qkv).narrow(2, 64, 32);
  expect_close(dvalues.mul(exact(qkv).narrow(2, 64, 32)).sum().to(qkv.scalar_type()), y.square().sum(), 3);
}

TEST_P(TunedKernels, DropAttentionWeightsAtTheRateAsked) {
  // The first position attends to itself alone, so its output is either dropped or kept whole.
  const Tensor y =
      tuned().attention(random({1024, 8, 384}).fill_(1), {16, 16, 8, {0.1, RandomKey(3)}}).output;
  EXPECT_NEAR(exact(y).select(1, 0).eq(0).to(at::kDouble).mean().item<double>(), 0.1, 0.012);
}

}  // namespace
}  // namespace braid::kernels
