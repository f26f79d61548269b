// Each tuned kernel of the device under test, against LibTorch's plain operation run in fp64 on the CPU. Each
// has an odd size, and one that suits wide loads.
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <random>

#include "kernels/cpu/memory_pool.h"
#include "kernels/tuned.h"

namespace braid::kernels {
namespace {

using at::Tensor;

INSTANTIATE_TEST_SUITE_P(ByTypeAndThreads, TunedKernels,
                         testing::Combine(testing::Values(Precision::fp32, Precision::bf16, Precision::fp16),
                                          testing::ValuesIn(testing_gpu() ? std::vector{1}
                                                                          : std::vector{1, 3})));

TEST_P(TunedKernels, MultiplyAsALinearLayerDoes) {
  for (const auto& [rows, in, out] : {std::tuple(1, 1, 1),
                                      {1, 40, 33},
                                      {9, 1, 5},
                                      {7, 33, 1},
                                      {67, 129, 45},
                                      {64, 128, 48},
                                      {790, 800, 810},
                                      {700, 1537, 401},
                                      {13, 130, 3075},
                                      {257, 259, 264},
                                      {256, 261, 263}}) {
    const Tensor x = random({rows, in});
    const Tensor weight = random({out, in});
    const Tensor bias = random({rows % 2 + out}).narrow(0, rows % 2, out);
    const Tensor y = random({rows, out}).fill_(NAN);
    tuned().matmul(y, x, weight.t(), {});
    expect_close(y, exact(x).mm(exact(weight).t()));
    tuned().matmul(y, x, weight.t(), {.bias = bias});
    expect_close(y, exact(x).mm(exact(weight).t()).add(exact(bias)));

    const Tensor dx = random({rows, in}).fill_(NAN);
    tuned().matmul(dx, y, weight, {});
    expect_close(dx, exact(y).mm(exact(weight)));

    const Tensor dweight = placed(at::randn({out, in}));
    const Tensor before = exact(dweight);
    tuned().matmul(dweight, y.t(), x, {.accumulate = true});
    expect_close(dweight, before.add(exact(y).t().mm(exact(x))), gradient_roundings());
  }
}

TEST_P(TunedKernels, MultiplyThinMatricesAndAccumulateInColumns) {
  for (const auto& [rows, width, rank] : {std::tuple(131, 192, 16), {67, 77, 5}, {19, 70, 1601}}) {
    const Tensor whole = random({rows, 16 + width + 8});
    const Tensor expected = exact(whole).clone();
    const Tensor y = whole.narrow(1, 16, width);
    const Tensor hidden = random({rows, int64_t{2} * rank}).narrow(1, rank, rank);
    const Tensor b = random({width, rank});
    tuned().matmul(y, hidden, b.t(), {.accumulate = true});
    expected.narrow(1, 16, width).add_(exact(hidden).mm(exact(b).t()));
    expect_close(whole, expected);

    const Tensor db = placed(at::full({width, rank}, NAN));
    tuned().matmul(db, y.t(), hidden, {});
    tuned().matmul(db, y.t(), hidden, {.accumulate = true});
    expect_close(db, exact(y).t().mm(exact(hidden)).mul(2), gradient_roundings());
  }
}

TEST_P(TunedKernels, SumColumns) {
  for (const auto& [rows, width] : {std::pair(111, 301), {111, 520}, {1, 8}}) {
    const Tensor x = random({3, rows, width});
    const Tensor sums = placed(at::ones({width}));
    tuned().add_column_sums(sums, x);
    expect_close(sums, exact(x).flatten(0, 1).sum(0).add(1));
  }
}

TEST_P(TunedKernels, Normalise) {
  for (const bool centered : {true, false}) {
    for (const auto& [width, offset] :
         {std::pair(5, 0), {64, 0}, {64, 1}, {389, 0}, {520, 0}, {1001, 0}, {4104, 0}}) {
      const NormOptions options{
          .centered = centered, .epsilon = 1e-3, .weight_offset = width % 2 == 0 ? 1.0 : 0.0};
      const Tensor x = random({3, width > 1000 ? 11 : 70, width}).add(2);
      const Tensor dy = random(x.sizes());
      const Tensor weight = random({offset + width}).narrow(0, offset, width);
      const Tensor bias = centered ? random({width}) : Tensor();
      expect_close(tuned().norm(x, weight, bias, options),
                   plain.norm(exact(x), exact(weight), exact(bias), options));

      for (const Tensor& residual : {Tensor(), random(x.sizes())}) {
        const Tensor sums = placed(at::ones({2, width}));
        const Tensor exact_sums = exact(sums);
        expect_close(
            tuned().norm_backward(dy, x, weight, sums[0], centered ? sums[1] : Tensor(), residual, options),
            plain.norm_backward(exact(dy), exact(x), exact(weight), exact_sums[0],
                                centered ? exact_sums[1] : Tensor(), exact(residual), options));
        expect_close(sums, exact_sums);
      }
    }
  }
}

TEST_P(TunedKernels, NormaliseQueryAndKeyHeads) {
  for (const auto& [rows, heads, kv_heads, size] :
       {std::tuple<int64_t, int64_t, int64_t, int64_t>(1, 1, 1, 5),
        {67, 6, 2, 16},
        {9, 2, 1, 264},
        {45, 3, 3, 37}}) {
    const HeadNormOptions options{
        .heads = heads,
        .kv_heads = kv_heads,
        .query_weight = random({size}),
        .key_weight = random({size}),
        .norm = {.centered = false, .epsilon = 1e-3, .weight_offset = heads == 6 ? 1.0 : 0.0}};
    HeadNormOptions reference = options;
    reference.query_weight = exact(options.query_weight);
    reference.key_weight = exact(options.key_weight);
    const Tensor qkv = random({2, rows, (heads + 2 * kv_heads) * size});
    const Tensor dy = random(qkv.sizes());
    expect_close(tuned().norm_heads(qkv, options), plain.norm_heads(exact(qkv), reference));

    const Tensor sums = placed(at::ones({2, size}));
    const Tensor exact_sums = exact(sums);
    expect_close(tuned().norm_heads_backward(dy, qkv, sums, options),
                 plain.norm_heads_backward(exact(dy), exact(qkv), exact_sums, reference));
    expect_close(sums, exact_sums);
  }
}

// Selective recompute makes the norm again from the sum, and must get the same bits.
TEST_P(TunedKernels, AddAResidualAndNormaliseTheSum) {
  for (const int64_t width : {37, 264}) {
    for (const double rate : {0.0, 0.3}) {
      const DropoutMask mask{.rate = rate, .key = RandomKey(1), .first_sample = 4, .first_position = 9};
      const Tensor x = random({3, 13, width});
      const Tensor residual = random(x.sizes());
      const Tensor weight = random({width});
      const Tensor bias = random({width});
      const NormedSum made = tuned().add_and_norm(x, mask, residual, weight, bias, {});
      expect_close(made.sum, plain.dropout(exact(x), mask, exact(residual)));
      EXPECT_TRUE(made.normed.equal(tuned().norm(made.sum, weight, bias, {})));
    }
  }
}

TEST_P(TunedKernels, Convolve) {
  if (tested_device().is_gpu()) {
    GTEST_SKIP() << "a GPU's convolutions are LibTorch's own";
  }
  // The first four have more filters than images, so in bf16 they are unfolded.
  // The last three have enough images for Winograd's method, in groups and blocks that they do not fill.
  std::vector<std::array<int, 7>> cases{
      {1, 3, 40, 5, 4, 7, 2},     {3, 21, 35, 7, 6, 3, 2},  {2, 33, 70, 3, 5, 1, 2},
      {5, 9, 20, 4, 3, 2, 1},     {7, 1, 1, 1, 1, 1, 1},    {7, 3, 17, 29, 23, 7, 2},
      {7, 16, 32, 32, 32, 3, 1},  {7, 5, 7, 9, 14, 3, 2},   {7, 19, 6, 8, 5, 1, 2},
      {7, 4, 3, 10, 11, 2, 3},    {7, 40, 40, 2, 2, 3, 1},  {17, 16, 32, 22, 26, 3, 1},
      {130, 48, 16, 4, 10, 3, 1}, {800, 16, 16, 2, 2, 3, 1}};
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 generator(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(generator() % most); };
    cases.push_back({8 + up_to(20), up_to(36), up_to(40), up_to(18), up_to(18), up_to(5), up_to(4)});
  }
  for (const auto& sizes : cases) {
    SCOPED_TRACE(testing::PrintToString(sizes));
    const auto [samples, inputs, outputs, height, width, size, stride] = sizes;
    const Tensor x = random({samples, inputs, height, width});
    const Tensor filters = random({outputs, inputs, size, size});
    const Tensor y = tuned().convolve(x, filters, stride);
    expect_close(y, plain.convolve(exact(x), exact(filters), stride));
    const Tensor dy = random(y.sizes());
    const auto expected = plain.convolve_backward(exact(dy), exact(x), exact(filters), stride, true);
    expect_close(tuned().convolve_backward(dy, x, filters, stride, true).x, expected.x);
    expect_close(tuned().convolve_backward(dy, x, filters, stride, false).filters, expected.filters);
  }
}

TEST_P(TunedKernels, ConvolveWithinTheCopiesThatTheyDeclare) {
  if (tested_device().is_gpu()) {
    GTEST_SKIP() << "the pool holds only the host's memory";
  }
  const Tensor x = random({24, 32, 32, 32});
  const Tensor filters = random({32, 32, 3, 3});
  memory_pool::reset_peak();
  const ConvolutionGradients gradients = tuned().convolve_backward(x, x, filters, 1, true);
  const memory_pool::Usage usage = memory_pool::usage();
  const int64_t operand_bytes = (2 * x.numel() + filters.numel()) * static_cast<int64_t>(sizeof(float));
  EXPECT_LE(usage.peak_used_bytes - usage.used_bytes, tuned().convolution_copies(x) * operand_bytes);
}

TEST_P(TunedKernels, NormaliseGroupsOfImages) {
  for (const bool rectifies : {false, true}) {
    for (const int side : {3, 32}) {
      const BatchNormOptions options{4, 1e-3, rectifies};
      const Tensor x = random({11, 13, side, side}).add(2);
      const Tensor weight = placed(at::randn({13}));
      const Tensor bias = placed(at::randn({13}));
      const Normalised made = tuned().batch_norm(x, weight, bias, options);
      const Normalised expected = plain.batch_norm(exact(x), exact(weight), exact(bias), options);
      expect_close(made.output, expected.output);
      expect_close(made.statistics, expected.statistics);

      // Rounding may move an output across zero, so both take the same one.
      const Tensor dy = random(x.sizes());
      const Tensor sums = placed(at::ones({2, 13}));
      const Tensor expected_sums = exact(sums);
      expect_close(tuned().batch_norm_backward(dy, x, made, weight, sums[0], sums[1], options),
                   plain.batch_norm_backward(exact(dy), exact(x), {exact(made.output), expected.statistics},
                                             exact(weight), expected_sums[0], expected_sums[1], options));
      expect_close(sums, expected_sums);
    }
  }
}

TEST_P(TunedKernels, Activate) {
  for (const double spread : {1.0, precision() == Precision::fp16 ? 30.0 : 60.0}) {
    for (const auto& [rows, half] : {std::pair<int64_t, int64_t>(89, 131), {3, 2056}}) {
      const Tensor x = random({3, rows, 2 * half}).mul(spread);
      const Tensor dy = random(x.sizes());
      const Tensor half_dy = random({3, rows, half});
      for (const GeluForm form : {GeluForm::tanh, GeluForm::erf}) {
        expect_close(tuned().gelu(x, form), plain.gelu(exact(x), form));
        const Tensor dx = plain.gelu_backward(exact(dy), exact(x), {}, form);
        expect_close(tuned().gelu_backward(dy, x, {}, form), dx);
        // A back end may sum the gradient before or after it rounds it.
        const Tensor sums = placed(at::ones({2 * half}));
        expect_close(tuned().gelu_backward(dy, x, sums, form), dx);
        EXPECT_LE(error_of(sums, dx.flatten(0, 1).sum(0).add(1)), tolerance(x.scalar_type()));
      }
      for (const Gate gate : {Gate::silu, Gate::gelu}) {
        expect_close(tuned().glu(x, gate), plain.glu(exact(x), gate));
        expect_close(tuned().glu_backward(half_dy, x, gate),
                     plain.glu_backward(exact(half_dy), exact(x), gate));
      }
    }
  }
}

TEST_P(TunedKernels, DropOut) {
  for (const Tensor& x : {random({5, 70, 301}), random({2, 3, 2056})}) {
    for (const double rate : {0.0, 0.3}) {
      const DropoutMask mask{rate, RandomKey(1), 4};
      for (const Tensor& residual : {Tensor(), random(x.sizes())}) {
        expect_close(tuned().dropout(x, mask, residual), plain.dropout(exact(x), mask, exact(residual)));
      }
    }
  }
}

TEST_P(TunedKernels, Rotate) {
  for (const auto& [half, size] :
       {std::pair<int64_t, int64_t>(11, 22), {16, 32}, {47, 94}, {8, 24}, {8, 21}}) {
    const AttentionOptions options{.heads = 4, .kv_heads = 2, .head_size = size};
    const Tensor qkv = random({3, 90, 8 * options.head_size});
    const Tensor expected = exact(qkv);
    const Tensor angles = at::randn({90, half});
    tuned().rotate(qkv, placed(angles.cos()), placed(angles.sin()), options);
    plain.rotate(expected, exact(angles.cos()), exact(angles.sin()), options);
    expect_close(qkv, expected);
  }
}

TEST_P(TunedKernels, TakeTheLossOfAPartOfTheVocabulary) {
  for (const int classes : {1003, 4104, 8}) {
    const Tensor logits = random({130, classes}).mul(8);
    const Tensor targets = at::randint(-classes / 2, 3 * classes / 2, {130}, at::kLong);
    const Tensor expected = exact(logits);
    const Tensor terms = tuned().loss_terms(logits, placed(targets));
    expect_close(terms, plain.loss_terms(expected, targets));

    const Tensor log_sums = terms[0].add(0.5);
    const Tensor scale = at::full({}, 0.01, at::kDouble);
    tuned().loss_backward(logits, placed(targets), log_sums, placed(scale), 0);
    plain.loss_backward(expected, targets, exact(log_sums), scale, 0);
    expect_close(logits, expected);
  }
}

TEST_P(TunedKernels, TakeAWholeLossAndItsGradientAtOnce) {
  for (const int classes : {1003, 8209, 8}) {
    const Tensor logits = empty_logits(21, classes).copy_(random({21, classes}).mul(8));
    const Tensor targets = at::randint(classes, {21}, at::kLong);
    targets[0] = classes - 1;
    targets[5] = -1;
    const Tensor expected = exact(logits);
    const Tensor scale = at::full({}, 0.01, at::kDouble);
    expect_close(tuned().loss_terms(logits, placed(targets)), plain.loss_terms(expected, targets));
    expect_close(tuned().loss_and_gradient(logits, placed(targets), placed(scale), 0),
                 plain.loss_and_gradient(expected, targets, scale, 0));
    expect_close(logits, expected);
    EXPECT_FALSE(exact(logits)[5].any().item<bool>());
  }
}

TEST_P(TunedKernels, TakeTheLossOfCappedLogits) {
  for (const auto& [classes, cap] : {std::pair(1003, 5.0), {4104, 30.0}, {8, 1000.0}}) {
    const Tensor logits = empty_logits(21, classes).copy_(random({21, classes}).mul(4));
    const Tensor uncapped = exact(logits);
    tuned().cap_logits(logits, cap);
    expect_close(logits, uncapped.div(cap).tanh().mul(cap));

    const Tensor targets = at::randint(classes, {21}, at::kLong);
    const Tensor scale = at::full({}, 0.01, at::kDouble);
    const Tensor expected = exact(logits);
    const Tensor copy = empty_logits(21, classes).copy_(logits);
    const Tensor log_sums = tuned().loss_terms(copy, placed(targets))[0];
    tuned().loss_backward(copy, placed(targets), log_sums, placed(scale), cap);
    expect_close(tuned().loss_and_gradient(logits, placed(targets), placed(scale), cap),
                 plain.loss_and_gradient(expected, targets, scale, cap));
    expect_close(logits, expected);
    expect_close(copy, expected);
  }
}

TEST_P(TunedKernels, MultiplyAndSumLogitsWhereTheyLie) {
  for (const auto& [rows, in, classes] :
       {std::tuple(259, 256, 257), {256, 264, 271}, {256, 259, 261}, {5, 8, 3}}) {
    const Tensor x = random({rows, in});
    const Tensor weight = random({classes, in});
    const Tensor bias = random({classes});
    const Tensor y = empty_logits(rows, classes);
    tuned().matmul(y, x, weight.t(), {.bias = bias});
    expect_close(y, exact(x).mm(exact(weight).t()).add(exact(bias)));

    const Tensor dx = random({rows, in}).fill_(NAN);
    tuned().matmul(dx, y, weight, {});
    expect_close(dx, exact(y).mm(exact(weight)));
    const Tensor dweight = placed(at::full({classes, in}, NAN));
    tuned().matmul(dweight, y.t(), x, {});
    expect_close(dweight, exact(y).t().mm(exact(x)), gradient_roundings());
    const Tensor dbias = placed(at::zeros({classes}));
    tuned().add_column_sums(dbias, y);
    expect_close(dbias, exact(y).sum(0));
  }
}

TEST_P(TunedKernels, Update) {
  UpdateRule<double> rule{0.5, 0.01, 0.99, 0.1, 0.9, 0.1, 0.95, 0.05, 1.3, 1e-3};
  for (const auto& [moments, count] :
       {std::pair(0, 70001), {1, 70001}, {2, 1'100'001}, {0, 4096}, {1, 4096}, {2, 70000}}) {
    rule.looks_ahead = moments == 1 && count == 4096;
    UpdateTarget target{placed(at::randn({count})),
                        placed(at::randn({count})),
                        {},
                        precision() != Precision::fp32 ? random({count}) : Tensor()};
    UpdateTarget expected{exact(target.master), exact(target.gradient), {}, {}};
    for (int moment = 0; moment < moments; ++moment) {
      expected.moments.push_back(exact(target.moments.emplace_back(placed(at::randn({count}).abs()))));
    }
    const Tensor sum = placed(at::ones({}, at::kDouble));
    tuned().add_squares(sum, target.gradient);
    EXPECT_LE(error_of(sum, expected.gradient.square().sum().add(1)), 1e-6);
    tuned().update(target, rule);
    plain.update(expected, rule);
    expect_close(target.master, expected.master);
    for (int moment = 0; moment < moments; ++moment) {
      expect_close(target.moments[moment], expected.moments[moment]);
    }
    EXPECT_TRUE(!target.working.defined() ||
                target.working.equal(target.master.to(scalar_type(precision()))));
  }
}

TEST_P(TunedKernels, PoolTheFirstOfTheLargestPixels) {
  for (const PoolOptions options : {PoolOptions{3, 2, 1}, {2, 2, 0}, {5, 1, 2}, {2, 3, 1}, {1, 1, 0}}) {
    for (const auto& [height, width] : {std::pair(37, 70), {64, 64}, {3, 2}}) {
      // Rounding makes ties, and a plane of -inf ties with the padding.
      const Tensor x = random({2, 5, height, width}).round();
      x[1][2].fill_(-INFINITY);
      const Pooled expected = plain.max_pool(exact(x), options);
      const Pooled pooled = tuned().max_pool(x, options);
      EXPECT_TRUE(exact(pooled.output).equal(expected.output));
      EXPECT_TRUE(pooled.indices.cpu().equal(expected.indices));
    }
  }
}

TEST_P(TunedKernels, PassOnValuesThatAreNotNumbers) {
  const Tensor x = random({1, 4, 48});
  x[0][1][3].fill_(NAN);
  const auto has_nan = [](const Tensor& y) { return y.isnan().any().item<bool>(); };
  EXPECT_TRUE(has_nan(tuned().gelu(x, GeluForm::tanh)));
  EXPECT_TRUE(has_nan(tuned().gelu(x, GeluForm::erf)));
  EXPECT_TRUE(has_nan(tuned().max_pool(x.unsqueeze(0), {.size = 3, .stride = 2, .padding = 1}).output));
  EXPECT_TRUE(has_nan(tuned().norm(x, random({48}), {}, {})));
  EXPECT_TRUE(has_nan(tuned().attention(x, {.heads = 1, .kv_heads = 1, .head_size = 16}).output));
  EXPECT_TRUE(
      has_nan(tuned().attention(x, {.heads = 1, .kv_heads = 1, .head_size = 16, .soft_cap = 5}).output));
  EXPECT_TRUE(has_nan(tuned().loss_terms(x[0], placed(at::zeros({4}, at::kLong)))));
}

}  // namespace
}  // namespace braid::kernels
