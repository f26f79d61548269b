// The reference kernels, against LibTorch's fused operations.
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "kernels/reference.h"

namespace braid::kernels {
namespace {

using at::Tensor;

TEST(PlainKernels, AttendAsLibTorchsFusedOperationDoes) {
  const AttentionOptions options{.heads = 4, .kv_heads = 2, .head_size = 6};
  const Tensor qkv = at::randn({2, 9, 48}, at::kDouble).requires_grad_();
  const auto parts = qkv.view({2, 9, 8, 6}).transpose(1, 2).split_with_sizes({4, 2, 2}, 1);
  const Tensor y = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true, {}, true)
                       .transpose(1, 2)
                       .flatten(2);
  const Tensor dy = at::randn(y.sizes(), at::kDouble);
  y.backward(dy);
  EXPECT_LE(error_of(plain.attention(qkv.detach(), options).output, y.detach()), 1e-13);
  EXPECT_LE(error_of(plain.attention(qkv.detach(), options).backward(dy).qkv, qkv.grad()), 1e-13);
}

TEST(PlainKernels, TakeTheLossAsLibTorchsFusedOperationDoes) {
  const Tensor logits = at::randn({7, 13}, at::kDouble).requires_grad_();
  const Tensor targets = at::randint(13, {7}, at::kLong);
  const Tensor loss = at::cross_entropy_loss(logits, targets);
  loss.backward();
  const Tensor copy = logits.detach().clone();
  const Tensor terms = plain.loss_terms(copy, targets);
  EXPECT_NEAR(terms[0].sub(terms[1]).mean().item<double>(), loss.item<double>(), 1e-13);
  plain.loss_backward(copy, targets, terms[0], at::full({}, 1.0 / 7, at::kDouble), 0);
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
}  // namespace braid::kernels
