// The kernels of a mixture of experts on the device under test, against plain operations in fp64.
#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>

#include "kernels/tuned.h"

namespace braid::kernels {
namespace {

TEST_P(TunedKernels, ChooseTheTopExpertsWithTiesToTheLowerIndex) {
  const at::Tensor scores = at::randint(4, {301, 13}, at::kFloat);
  const at::Tensor untied = scores.sub(at::arange(13).div(100));
  for (const int64_t count : {1, 4, 13}) {
    EXPECT_TRUE(tuned().top_k(placed(scores), count).cpu().equal(std::get<1>(untied.topk(count))));
  }
  const at::Tensor chosen = tuned().top_k(placed(at::tensor({NAN, 1.0F, NAN, 2.0F}).view({1, 4})), 4);
  EXPECT_TRUE(std::get<0>(chosen.cpu().sort()).equal(at::arange(4).view({1, 4})));
}

TEST_P(TunedKernels, MultiplyGroupsOfRowsByTheirOwnMatrices) {
  const std::vector<RowGroup> groups{{.matrix = 0, .rows = {0, 1}, .accumulate = false},
                                     {.matrix = 2, .rows = {1, 70}},
                                     {.matrix = 3, .rows = {70, 77}}};
  const at::Tensor x = random({77, 33});
  const at::Tensor stack = random({4, 45, 33});
  const at::Tensor y = random({77, 45}).fill_(NAN);
  tuned().grouped_matmul(y, x, stack.mT(), groups);
  const at::Tensor gradient = placed(at::randn({4, 45, 33}));
  const at::Tensor expected = exact(gradient).clone();
  tuned().grouped_outer_products(gradient, y, x, groups);
  for (const auto& [matrix, rows, accumulates] : groups) {
    const at::Tensor own = exact(x).slice(0, rows.begin, rows.end);
    expect_close(y.slice(0, rows.begin, rows.end), own.mm(exact(stack)[matrix].t()));
    expected[matrix].addmm_(exact(y).slice(0, rows.begin, rows.end).t(), own, accumulates ? 1 : 0);
  }
  expect_close(gradient, expected, gradient_roundings());
}

TEST_P(TunedKernels, WeighAGatedUnitAndAddItsRows) {
  for (const Gate gate : {Gate::silu, Gate::gelu}) {
    const at::Tensor x = random({203, 2L * 37});
    const at::Tensor dy = random({203, 37});
    const at::Tensor weights = placed(at::randn({203}));
    const at::Tensor input = exact(x).clone().requires_grad_();
    const at::Tensor factors = exact(weights).clone().requires_grad_();
    const at::Tensor first = input.narrow(1, 0, 37);
    const at::Tensor gated = gate == Gate::silu ? at::silu(first) : at::gelu(first, "tanh");
    const at::Tensor expected = gated.mul(input.narrow(1, 37, 37)).mul(factors.unsqueeze(1));
    expected.backward(exact(dy));
    expect_close(tuned().weighted_glu(x, weights, gate), expected.detach(), 2);
    const WeightedGluGradients gradients = tuned().weighted_glu_backward(dy, x, weights, gate);
    expect_close(gradients.output, expected.detach(), 2);
    expect_close(gradients.x, input.grad(), 2);
    EXPECT_LE(error_of(gradients.weights, factors.grad()), tolerance(x.scalar_type()));

    const at::Tensor rows = at::randint(50, {203}, at::kLong);
    const at::Tensor sums = placed(at::randn({50, 37}));
    const at::Tensor added = exact(sums).index_add(0, rows, exact(dy));
    tuned().add_to_rows(sums, placed(rows), dy);
    expect_close(sums, added);
  }
}

}  // namespace
}  // namespace braid::kernels
