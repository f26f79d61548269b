// Each tuned kernel against LibTorch's plain operation, run in fp64 on the same inputs.
#include "kernels/kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include <tuple>

#include "kernels/cpu/product.h"
#include "kernels/cpu/tile_product.h"

namespace braid {
namespace {

using at::Tensor;

const Kernels& plain = kernels_for(Precision::fp64);

Tensor exact(const Tensor& x) { return x.defined() ? x.to(at::kDouble, false, true) : x; }

double error_of(const Tensor& actual, const Tensor& expected) {
  EXPECT_EQ(actual.sizes(), expected.sizes());
  return exact(actual).sub(expected).norm().item<double>() / (expected.norm().item<double>() + 1e-30);
}

class TunedKernels : public testing::TestWithParam<std::tuple<Precision, int>> {
 protected:
  void SetUp() override { at::set_num_threads(std::get<1>(GetParam())); }
  void TearDown() override { at::set_num_threads(1); }

  static Precision precision() { return std::get<0>(GetParam()); }
  static const Kernels& tuned() { return kernels_for(precision()); }
  static Tensor random(at::IntArrayRef shape) { return at::randn(shape).to(scalar_type(precision())); }

  static void expect_linear_products(decltype(&cpu::product) matmul);

  // A result is as good as its own type allows: one rounding in bf16, and a few in fp32.
  static void expect_close(const Tensor& actual, const Tensor& expected) {
    EXPECT_LE(error_of(actual, expected), actual.scalar_type() == at::kBFloat16 ? 4e-3 : 3e-6);
  }
};

INSTANTIATE_TEST_SUITE_P(ByTypeAndThreads, TunedKernels,
                         testing::Combine(testing::Values(Precision::fp32, Precision::bf16),
                                          testing::Values(1, 3)));

TEST_P(TunedKernels, MultiplyAsALinearLayerDoes) {
  expect_linear_products([](const Tensor& out, const Tensor& a, const Tensor& b,
                            const MatmulOptions& options) { tuned().matmul(out, a, b, options); });
  // The library by itself too, as this processor may never send it some of these.
  if (precision() == Precision::fp32) expect_linear_products(&cpu::product);
}

void TunedKernels::expect_linear_products(decltype(&cpu::product) matmul) {
  for (const auto& [rows, in, out] :
       {std::tuple(1, 1, 1), {1, 40, 33}, {9, 1, 5}, {7, 33, 1}, {67, 129, 45}, {790, 800, 810}}) {
    const Tensor x = random({rows, in});
    const Tensor weight = random({out, in});
    const Tensor bias = random({out});
    const Tensor y = random({rows, out});
    matmul(y, x, weight.t(), {.bias = bias});
    expect_close(y, exact(x).mm(exact(weight).t()).add(exact(bias)));

    const Tensor dx = random({rows, in});
    matmul(dx, y, weight, {});
    expect_close(dx, exact(y).mm(exact(weight)));

    const Tensor dweight = at::randn({out, in});
    const Tensor before = exact(dweight);
    matmul(dweight, y.t(), x, {.accumulate = true});
    expect_close(dweight, before.add(exact(y).t().mm(exact(x))));
  }
}

TEST_P(TunedKernels, SumColumns) {
  const Tensor x = random({3, 111, 301});
  const Tensor sums = at::ones({301});
  tuned().add_column_sums(sums, x);
  expect_close(sums, exact(x).sum({0, 1}).add(1));
}

TEST_P(TunedKernels, Normalise) {
  for (const bool centered : {true, false}) {
    for (const int width : {5, 64, 389}) {
      const NormOptions options{centered, 1e-3};
      const Tensor x = random({3, 70, width}).add(2);
      const Tensor dy = random(x.sizes());
      const Tensor weight = random({width});
      const Tensor bias = centered ? random({width}) : Tensor();
      expect_close(tuned().norm(x, weight, bias, options),
                   plain.norm(exact(x), exact(weight), exact(bias), options));

      const Tensor sums = at::ones({2, width});
      const Tensor exact_sums = exact(sums);
      expect_close(tuned().norm_backward(dy, x, weight, sums[0], centered ? sums[1] : Tensor(), options),
                   plain.norm_backward(exact(dy), exact(x), exact(weight), exact_sums[0],
                                       centered ? exact_sums[1] : Tensor(), options));
      expect_close(sums, exact_sums);
    }
  }
}

TEST_P(TunedKernels, Activate) {
  for (const double spread : {1.0, 60.0}) {
    const Tensor x = random({3, 90, 262}).mul(spread);
    const Tensor dy = random(x.sizes());
    const Tensor half_dy = random({3, 90, 131});
    expect_close(tuned().gelu(x), plain.gelu(exact(x)));
    expect_close(tuned().gelu_backward(dy, x), plain.gelu_backward(exact(dy), exact(x)));
    expect_close(tuned().swiglu(x), plain.swiglu(exact(x)));
    expect_close(tuned().swiglu_backward(half_dy, x), plain.swiglu_backward(exact(half_dy), exact(x)));
  }
}

TEST_P(TunedKernels, DropOut) {
  const Tensor x = random({5, 70, 201});
  for (const double rate : {0.0, 0.3}) {
    const DropoutMask mask{rate, RandomKey(1), 4};
    for (const Tensor& residual : {Tensor(), random(x.sizes())}) {
      expect_close(tuned().dropout(x, mask, residual), plain.dropout(exact(x), mask, exact(residual)));
    }
  }
}

TEST_P(TunedKernels, Rotate) {
  const AttentionOptions options{.heads = 4, .kv_heads = 2, .head_size = 22};
  const Tensor qkv = random({3, 90, 176});
  const Tensor expected = exact(qkv);
  const Tensor angles = at::randn({90, 11});
  tuned().rotate(qkv, angles.cos(), angles.sin(), options);
  plain.rotate(expected, exact(angles.cos()), exact(angles.sin()), options);
  expect_close(qkv, expected);
}

TEST_P(TunedKernels, Attend) {
  for (const auto& [sequence, heads, kv_heads, size] :
       {std::tuple(1, 1, 1, 1), {31, 3, 3, 7}, {64, 2, 1, 64}, {131, 6, 2, 40}}) {
    for (const double rate : {0.0, 0.2}) {
      const AttentionOptions options{heads, kv_heads, size, {rate, RandomKey(2), 3, 5}};
      const Tensor qkv = random({2, sequence, static_cast<int64_t>(heads + 2 * kv_heads) * size});
      const Tensor dy = random({2, sequence, static_cast<int64_t>(heads) * size});
      expect_close(tuned().attention(qkv, options), plain.attention(exact(qkv), options));
      expect_close(tuned().attention_backward(dy, qkv, options),
                   plain.attention_backward(exact(dy), exact(qkv), options));
    }
  }
}

TEST_P(TunedKernels, TakeTheLossOfAPartOfTheVocabulary) {
  const Tensor logits = random({130, 1003}).mul(8);
  const Tensor targets = at::randint(-500, 1500, {130}, at::kLong);
  const Tensor expected = exact(logits);
  const Tensor terms = tuned().loss_terms(logits, targets);
  expect_close(terms, plain.loss_terms(expected, targets));

  const Tensor log_sums = terms[0].add(0.5);
  tuned().loss_backward(logits, targets, log_sums, 0.01);
  plain.loss_backward(expected, targets, exact(log_sums), 0.01);
  expect_close(logits, expected);
}

TEST_P(TunedKernels, Update) {
  constexpr int64_t count = 70001;
  const UpdateRule<double> rule{0.5, 0.01, 0.99, 0.1, 0.9, 0.1, 0.95, 0.05, 1.3, 1e-3};
  for (int moments = 0; moments <= 2; ++moments) {
    UpdateTarget target{at::randn({count}),
                        at::randn({count}),
                        {},
                        precision() == Precision::bf16 ? random({count}) : Tensor()};
    UpdateTarget expected{exact(target.master), exact(target.gradient), {}, {}};
    for (int moment = 0; moment < moments; ++moment) {
      expected.moments.push_back(exact(target.moments.emplace_back(at::randn({count}).abs())));
    }
    EXPECT_NEAR(tuned().sum_of_squares(target.gradient) / plain.sum_of_squares(expected.gradient), 1, 1e-6);
    tuned().update(target, rule);
    plain.update(expected, rule);
    expect_close(target.master, expected.master);
    for (int moment = 0; moment < moments; ++moment) {
      expect_close(target.moments[moment], expected.moments[moment]);
    }
    EXPECT_TRUE(!target.working.defined() || target.working.equal(target.master.to(at::kBFloat16)));
  }
}

TEST_P(TunedKernels, PassOnValuesThatAreNotNumbers) {
  const Tensor x = random({1, 4, 48});
  x[0][1][3] = NAN;
  const auto has_nan = [](const Tensor& y) { return y.isnan().any().item<bool>(); };
  EXPECT_TRUE(has_nan(tuned().gelu(x)));
  EXPECT_TRUE(has_nan(tuned().norm(x, random({48}), {}, {})));
  EXPECT_TRUE(has_nan(tuned().attention(x, {.heads = 1, .kv_heads = 1, .head_size = 16})));
  EXPECT_TRUE(has_nan(tuned().loss_terms(x[0], at::zeros({4}, at::kLong))));
}

// Here the compiler builds wide vectors from narrow ones, so this runs on any processor.
TEST(TileProduct, IsRightAtEveryRegisterWidth) {
  const Tensor a = at::randn({7, 64});
  const Tensor b = at::randn({7, 96});
  for (const auto product :
       {&cpu::tile_product<4, true>, &cpu::tile_product<8, true>, &cpu::tile_product<16, true>}) {
    const Tensor c = at::ones({64, 96});
    product({c.data_ptr<float>(), 96}, cpu::Matrix{a.data_ptr<float>(), 64}.transposed(),
            {b.data_ptr<float>(), 96}, {64, 96, 7});
    EXPECT_LE(error_of(c, exact(a).t().mm(exact(b)).add(1)), 1e-6);
  }
}

TEST(PlainKernels, AttendAsLibTorchsFusedOperationDoes) {
  const AttentionOptions options{.heads = 4, .kv_heads = 2, .head_size = 6};
  const Tensor qkv = at::randn({2, 9, 48}, at::kDouble).requires_grad_();
  const auto parts = qkv.view({2, 9, 8, 6}).transpose(1, 2).split_with_sizes({4, 2, 2}, 1);
  const Tensor y = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true, {}, true)
                       .transpose(1, 2)
                       .flatten(2);
  const Tensor dy = at::randn(y.sizes(), at::kDouble);
  y.backward(dy);
  EXPECT_LE(error_of(plain.attention(qkv.detach(), options), y.detach()), 1e-13);
  EXPECT_LE(error_of(plain.attention_backward(dy, qkv.detach(), options), qkv.grad()), 1e-13);
}

TEST(PlainKernels, TakeTheLossAsLibTorchsFusedOperationDoes) {
  const Tensor logits = at::randn({7, 13}, at::kDouble).requires_grad_();
  const Tensor targets = at::randint(13, {7}, at::kLong);
  const Tensor loss = at::cross_entropy_loss(logits, targets);
  loss.backward();
  const Tensor copy = logits.detach().clone();
  const Tensor terms = plain.loss_terms(copy, targets);
  EXPECT_NEAR(terms[0].sub(terms[1]).mean().item<double>(), loss.item<double>(), 1e-13);
  plain.loss_backward(copy, targets, terms[0], 1.0 / 7);
  EXPECT_LE(error_of(copy, logits.grad()), 1e-13);
}

TEST(Dropout, DropsAtItsRateAndKeepsTheMean) {
  const Tensor ones = at::ones({8, 100, 500}, at::kDouble);
  const Tensor kept = plain.dropout(ones, {0.25, RandomKey(1)}, {});
  EXPECT_NEAR(kept.eq(0).to(at::kDouble).mean().item<double>(), 0.25, 0.003);
  EXPECT_NEAR(kept.mean().item<double>(), 1, 0.004);
  // Neighbours along each axis, and other keys, are independent: their product keeps the mean too.
  for (int axis = 0; axis < 3; ++axis) {
    EXPECT_NEAR(kept.mul(kept.roll(1, axis)).mean().item<double>(), 1, 0.008);
  }
  EXPECT_NEAR(kept.mul(plain.dropout(ones, {0.25, RandomKey(2)}, {})).mean().item<double>(), 1, 0.008);
}

}  // namespace
}  // namespace braid
