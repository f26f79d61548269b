// What users' own blocks may do, and the mistakes that are refused before training.
#include <ATen/ops/full.h>

#include "cli/braid.h"
#include "data/data_loader.h"
#include "helpers.h"
#include "parallel/nn/layer_support.h"

namespace braid::parallel {
namespace {

using at::Tensor;
using Forward = std::function<Tensor(const Tensor&, const Context&)>;
using ForwardFactory = std::function<Forward(const Scope&)>;

class Lambda final : public PlainBlock {
 public:
  Lambda(const Scope& scope, const ForwardFactory& make, bool is_first)
      : forward_(make(scope)), is_first_(is_first) {}

  std::vector<std::string> inputs() const override {
    return std::vector<std::string>(is_first_ ? 0 : 1, "hidden");
  }

  Values forward(const Values& inputs, const Context& context) const override {
    return {{"hidden", forward_(is_first_ ? context.field("ids") : inputs.at("hidden"), context)}};
  }

 private:
  Forward forward_;
  bool is_first_;
};

class CustomBlock : public testing::Test {
 protected:
  CustomBlock() {
    model_.add_field("ids", {{3}});
    model_.add<Lambda>(
        "start", "start", [](const Scope& scope) { return TokenEmbedding(scope, 5, 4); }, true);
  }

  testing::AssertionResult refuses(const ForwardFactory& make, std::initializer_list<std::string> words) {
    return fails_with(ExitStatus::bad_input, words, [&] {
      model_.add<Lambda>("mine", "mine", make, false);
      model_.spec().describe(1, {1, {0, 2}});
    });
  }

  Model model_{Precision::bf16};
};

TEST_F(CustomBlock, ThatDetachesItsInputPassesNoGradientBack) {
  const ForwardFactory freeze = [](const Scope& /*scope*/) {
    return [](const Tensor& x, const Context& /*context*/) { return x.detach(); };
  };
  model_.add<Lambda>("mine", "mine", freeze, false);
  Values values{{"hidden", at::full({1, 3, 4}, 1, at::kBFloat16)}};
  BlockGraph::record(model_.block(1), values, {}).backward(values);
  EXPECT_EQ(values.at("hidden").abs().sum().item<float>(), 0);
}

TEST_F(CustomBlock, IsNeverGivenAnIdThatItsTableLacks) {
  struct Fives final : Dataset {
    int64_t size() const override { return 1; }
    Values load(int64_t /*index*/, RandomKey /*key*/) const override {
      return {{"ids", at::full({3}, 5, at::kInt)}};
    }
  } const data;
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"has 5", "\"ids\"", "0 to 4"},
                         [&] { data::load_sample({&data}, model_.spec()); }));
}

TEST_F(CustomBlock, MayNotReuseADropout) {
  const ForwardFactory twice = [](const Scope& scope) {
    return [drop = Dropout(scope, 0.1)](const Tensor& x, const Context& context) {
      return drop(drop(x, context), context);
    };
  };
  EXPECT_TRUE(refuses(twice, {"block mine", "a second time"}));
}

TEST_F(CustomBlock, MayNotGiveALayerAnotherType) {
  const ForwardFactory widened = [](const Scope& scope) {
    return [norm = Norm(scope, 4)](const Tensor& x, const Context& context) {
      return norm(x.to(at::kFloat), context);
    };
  };
  EXPECT_TRUE(refuses(widened, {"block mine", "Float", "bf16"}));
}

TEST_F(CustomBlock, MayNotGiveAViewOfAWeight) {
  const ForwardFactory latents = [](const Scope& scope) {
    return [weight = scope.parameter("weight", {3, 4}, {})](const Tensor& x, const Context& context) {
      return context.weight(weight).expand_as(x);
    };
  };
  EXPECT_TRUE(refuses(latents, {"view of a weight", "clone"}));
}

TEST_F(CustomBlock, MayNotUseALossThatBackwardComputes) {
  const ForwardFactory doubled = [](const Scope& scope) {
    return [output = ColumnLinear(scope, 4, {{"output", {5}}})](const Tensor& x, const Context& context) {
      const Tensor loss = predict_tokens(output, x, context.field("ids"), 5, context).at(loss_value);
      return x.mul(loss.to(x.scalar_type()));
    };
  };
  EXPECT_TRUE(refuses(doubled, {"predict_tokens", "vocabulary_loss"}));
}

TEST_F(CustomBlock, MayNotLeaveItsFeaturesDivided) {
  EXPECT_TRUE(refuses([](const Scope& scope) { return ColumnLinear(scope, 4, {{"up", {8}}}); },
                      {"block mine", "join again"}));
}

// As in Gemma 2: an MLP with a norm on its output.
class NormedMlp {
 public:
  NormedMlp(const Scope& scope, const TransformerConfig& config)
      : mlp_(scope, config.mlp_config()),
        norm_(scope / "output_norm", config.attention.hidden, config.norm) {}

  Tensor operator()(const Tensor& x, const Context& context) const {
    return norm_(mlp_(x, context), context);
  }

 private:
  TransformerMlp mlp_;
  Norm norm_;
};

TEST_F(CustomBlock, MayBeATransformerLayerWithAnotherMlp) {
  TransformerConfig config{.attention = {.hidden = 4, .heads = 2}, .mlp = 8};
  model_.add<TransformerLayer>("standard", "standard", config);
  config.make_mlp = [](const Scope& scope, const TransformerConfig& layer) {
    return NormedMlp(scope, layer);
  };
  model_.add<TransformerLayer>("mine", "mine", config);

  const ModelSpec& spec = model_.spec();
  EXPECT_EQ(spec.parameters.back().name, "mine.mlp.output_norm.bias");
  const BlockShape shape{.tensor = {0, 2}, .activation_memory = {.sequence_parallel = true}};
  EXPECT_EQ(spec.describe(2, shape).operations, spec.describe(1, shape).operations + 1);
}

}  // namespace
}  // namespace braid::parallel
