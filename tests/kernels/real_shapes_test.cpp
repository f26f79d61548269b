// The tuned kernels at the shapes of real models, against plain operations in fp64 on the same device.
// Anything but a real GPU takes a sixteenth of their rows.
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "kernels/tuned.h"
#include "support/range.h"

namespace braid::kernels {
namespace {

using at::Tensor;

class RealShapes : public TunedKernels {
 protected:
  static int64_t scaled(int64_t count) { return tested_device().id().is_cuda() ? count : count / 16; }
  static Tensor in_fp64(const Tensor& x) { return x.defined() ? x.to(at::kDouble, false, /*copy=*/true) : x; }

  static void expect_near(const Tensor& actual, const Tensor& expected, double roundings = 1) {
    ASSERT_EQ(actual.sizes(), expected.sizes());
    const auto error = in_fp64(actual).sub_(expected).norm().div(expected.norm()).item<double>();
    EXPECT_LE(error, roundings * tolerance(actual.scalar_type()));
  }

  struct AttentionCase {
    const char* name;
    int64_t sequence;
    AttentionOptions options;
    bool has_padding = false;
    bool has_bias = false;
  };

  // Masked cuDNN attention has given NaN where the length is an odd multiple of 64.
  static std::vector<AttentionCase> attention_cases() {
    return {{"GPT-2", scaled(1024), {.heads = 12, .kv_heads = 12, .head_size = 64}},
            {"Llama", scaled(4096), {.heads = 4, .kv_heads = 1, .head_size = 128}},
            {"Mistral", scaled(4096), {.heads = 4, .kv_heads = 2, .head_size = 128, .window = scaled(1000)}},
            {"BERT", scaled(1088), {.heads = 4, .kv_heads = 4, .head_size = 64, .causal = false}, true},
            {"T5", scaled(576), {.heads = 4, .kv_heads = 4, .head_size = 64, .causal = false}, true, true}};
  }

  static AttentionOptions options_of(const AttentionCase& each) {
    AttentionOptions options = each.options;
    if (each.has_padding) {
      options.key_counts = placed(at::tensor({each.sequence / 3, each.sequence}));
    }
    if (each.has_bias) {
      options.bias = placed(at::randn({options.heads, 2 * each.sequence - 1}));
    }
    return options;
  }

  static Tensor qkv_of(const AttentionCase& each) {
    return random(
        {2, each.sequence, (each.options.heads + 2 * each.options.kv_heads) * each.options.head_size});
  }
};

INSTANTIATE_TEST_SUITE_P(In16Bits, RealShapes,
                         testing::Combine(testing::Values(Precision::bf16, Precision::fp16),
                                          testing::Values(1)));

TEST_P(RealShapes, Attend) {
  for (const AttentionCase& each : attention_cases()) {
    SCOPED_TRACE(each.name);
    const AttentionOptions options = options_of(each);
    AttentionOptions reference = options;
    reference.bias = in_fp64(options.bias);
    const Tensor qkv = qkv_of(each);
    const Attention actual = tuned().attention(qkv, options);
    const Attention expected = plain.attention(in_fp64(qkv), reference);
    expect_near(actual.output, expected.output, 3);
    const Tensor dy = random(actual.output.sizes());
    expect_near(actual.backward(dy).qkv, expected.backward(in_fp64(dy)).qkv, 3);
  }
}

// A fused kernel's dropout mask is its own, so there is no reference for it.
TEST_P(RealShapes, KeepTheirMasksUnderDropout) {
  for (const AttentionCase& each : attention_cases()) {
    SCOPED_TRACE(each.name);
    AttentionOptions options = options_of(each);
    options.dropout = {0.1, RandomKey(5)};
    const int64_t width = options.kv_heads * options.head_size;
    const Tensor qkv = qkv_of(each);
    const Attention attention = tuned().attention(qkv, options);
    const Tensor gradient = in_fp64(attention.backward(attention.output).qkv);
    EXPECT_TRUE(gradient.isfinite().all().item<bool>());
    // The output is linear in the values, so this holds only if backward has the same mask.
    const Tensor along_values = gradient.mul(in_fp64(qkv)).slice(2, -width).sum();
    EXPECT_NEAR(along_values.div(in_fp64(attention.output).square().sum()).item<double>(), 1,
                3 * tolerance(qkv.scalar_type()));

    // The last query of the first sample sees neither padding nor what lies before its window.
    if (!each.has_padding && options.window == 0) {
      continue;
    }
    const Tensor changed = qkv.clone();
    const Range unseen =
        each.has_padding ? Range{each.sequence / 3, each.sequence} : Range{0, each.sequence - options.window};
    changed[0].slice(0, unseen.begin, unseen.end).slice(1, -2 * width).mul_(-2);
    EXPECT_TRUE(tuned().attention(changed, options).output[0][-1].equal(attention.output[0][-1]));
  }
}

TEST_P(RealShapes, Normalise) {
  for (const auto& [rows, width, centered] :
       {std::tuple(16384, 768, true), {2048, 4096, false}, {512, 12288, true}}) {
    SCOPED_TRACE(width);
    const NormOptions options{.centered = centered};
    const Tensor x = random({1, scaled(rows), width});
    const Tensor residual = random(x.sizes());
    const Tensor weight = random({width});
    const NormedSum made = tuned().add_and_norm(x, {}, residual, weight, {}, options);
    expect_near(made.sum, in_fp64(x).add(in_fp64(residual)));
    expect_near(made.normed, plain.norm(in_fp64(made.sum), in_fp64(weight), {}, options));

    const Tensor sums = placed(at::zeros({2, width}));
    const Tensor exact_sums = in_fp64(sums);
    expect_near(tuned().norm_backward(x, made.sum, weight, sums[0], sums[1], residual, options),
                plain.norm_backward(in_fp64(x), in_fp64(made.sum), in_fp64(weight), exact_sums[0],
                                    exact_sums[1], in_fp64(residual), options));
    expect_near(sums, exact_sums);
  }
}

TEST_P(RealShapes, PredictGpt2sVocabulary) {
  const int64_t rows = scaled(512);
  const int64_t width = scaled(768);
  constexpr int64_t classes = 50257;
  const Tensor x = random({rows, width});
  const Tensor weight = random({classes, width}).mul_(0.1);
  const Tensor targets = placed(at::randint(classes, {rows}, at::kLong));
  const Tensor scale = placed(at::full({}, 64, at::kDouble));  // As fp16's loss scale would have it.
  const Tensor logits = empty_logits(rows, classes);
  tuned().matmul(logits, x, weight.t(), {});
  expect_near(logits, in_fp64(x).mm(in_fp64(weight).t()));

  const Tensor expected = in_fp64(logits);
  expect_near(tuned().loss_and_gradient(logits, targets, scale, 0),
              plain.loss_and_gradient(expected, targets, scale, 0));
  expect_near(logits, expected);
  const Tensor dx = x.new_empty(x.sizes());
  tuned().matmul(dx, logits, weight, {});
  expect_near(dx, in_fp64(logits).mm(in_fp64(weight)));
  const Tensor dweight = placed(at::full({classes, width}, NAN));
  tuned().matmul(dweight, logits.t(), x, {});
  expect_near(dweight, in_fp64(logits).t().mm(in_fp64(x)), gradient_roundings());
}

}  // namespace
}  // namespace braid::kernels
