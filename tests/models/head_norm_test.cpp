// One weight serves every head, so tensor ranks that each have some heads must end with the same gradient.
#include "parallel/nn/layers/head_norm.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include "kernels/device.h"
#include "parallel/comm/in_process.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/parameters.h"

namespace braid {
namespace {

// Rows have 10 query heads, 5 key heads and 5 value heads, of 6 features.
class HeadNormBlock final : public Block {
 public:
  explicit HeadNormBlock(const Scope& scope) : norm_(scope, 10, 5, 6, {.centered = false}) {}

  std::vector<std::string> inputs() const override { return {hidden_value}; }
  Values forward(const Values& inputs, const Context& context) const override {
    return {{hidden_value, norm_(inputs.at(hidden_value), context)}};
  }

 private:
  HeadNorm norm_;
};

at::Tensor heads_of_rank(const at::Tensor& qkv, Share tensor) {
  const Range groups = split(5, tensor);
  const auto part = [&](int64_t start, int64_t width) {
    return qkv.narrow(-1, start + groups.begin * width, groups.size() * width);
  };
  return at::cat({part(0, 12), part(60, 6), part(90, 6)}, -1);
}

TEST(HeadNorm, GivesEveryTensorRankTheWholeGradientBitForBit) {
  ModelSpec spec{.precision = Precision::fp32};
  spec.buckets.emplace_back();
  const HeadNormBlock block({spec, "attention"});
  const at::Tensor weights = at::randn({parallel::bucket_elements(spec, 0, {})});
  const at::Tensor x = at::randn({3, 17, 120});
  const at::Tensor dy = at::randn(x.sizes());

  const auto gradient_on = [&](Share tensor, parallel::Communicator* group) {
    Parameters parameters(spec, tensor);
    parameters.buffers(0) = {weights, at::zeros(weights.sizes())};
    const Context context{.kernels = &kernels::cpu_device().kernels(Precision::fp32),
                          .parameters = &parameters,
                          .tensor = tensor,
                          .tensor_group = group};
    Values values{{hidden_value, heads_of_rank(x, tensor)}};
    Values gradients{{hidden_value, heads_of_rank(dy, tensor)}};
    BlockGraph::record(block, values, context).backward(gradients);
    return parameters.buffers(0).gradients;
  };
  const at::Tensor expected = gradient_on({}, nullptr);
  ASSERT_EQ(expected.count_nonzero().item<int64_t>(), 12);
  for (const int ranks : {2, 3, 4}) {
    std::vector<at::Tensor> found(ranks);
    parallel::run_in_process(ranks, [&](parallel::Communicator& group) {
      found[group.rank()] = gradient_on({group.rank(), ranks}, &group);
    });
    EXPECT_TRUE(found[0].allclose(expected, 1e-4, 1e-4));
    for (const at::Tensor& copy : found) {
      EXPECT_TRUE(copy.equal(found[0]));
    }
  }
}

}  // namespace
}  // namespace braid
