// What a comparison with PEFT cannot show: dropout's gradients, the initial values, and the base model.
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "helpers.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/model.h"
#include "parallel/nn/parameters.h"
#include "parallel/train_state.h"

namespace braid::parallel {
namespace {

models::ModelConfig with_adapters(const std::string& family,
                                  models::LoraTargets targets = models::all_linear) {
  models::ModelConfig config = awkward_model(family);
  config.lora = {.rank = 3, .alpha = 5, .dropout = 0.3, .targets = std::move(targets)};
  return config;
}

// A model's first transformer layer in training, with random weights.
struct AdaptedLayer {
  explicit AdaptedLayer(const models::ModelConfig& config)
      : model(models::build_model(config, Precision::fp64)),
        parameters(model->spec(), {}),
        x(at::randn({2, config.sequence, config.hidden}, at::kDouble)) {
    for (const int bucket : model->spec().blocks[1].buckets) {
      const int64_t size = bucket_elements(model->spec(), bucket, {});
      parameters.buffers(bucket) = {at::randn({size}, at::kDouble).mul(0.2), at::zeros({size}, at::kDouble)};
    }
  }

  at::Tensor forward() {
    Values values{{hidden_value, x}};
    graph = BlockGraph::record(model->block(1), values, context);
    return values.at(hidden_value);
  }

  std::unique_ptr<Model> model;
  Parameters parameters;
  at::Tensor x;
  Context context{.kernels = &model->kernels(), .parameters = &parameters, .training = true};
  BlockGraph graph;
};

TEST(Adapters, HaveTheGradientsOfFiniteDifferencesUnderDropout) {
  for (const models::ModelConfig& config : {with_adapters("gpt2"), with_adapters("llama"),
                                            with_adapters("llama", std::string(".*(q|v|up)_proj"))}) {
    AdaptedLayer layer(config);
    const at::Tensor dy = at::randn(layer.forward().sizes(), at::kDouble);
    Values gradients{{hidden_value, dy}};
    std::move(layer.graph).backward(gradients);
    const auto expect_slope = [&](const at::Tensor& values, const at::Tensor& gradient) {
      constexpr double step = 1e-6;
      const at::Tensor direction = at::randn(values.sizes(), at::kDouble);
      values.add_(direction, step);
      const at::Tensor above = layer.forward();
      values.sub_(direction, 2 * step);
      const double slope = above.sub(layer.forward()).mul(dy).sum().item<double>() / (2 * step);
      values.add_(direction, step);
      EXPECT_NEAR(gradient.mul(direction).sum().item<double>(), slope, 1e-6 * (1 + std::abs(slope)));
    };
    expect_slope(layer.x, gradients.at(hidden_value));
    for (const AdapterSpec& adapter : layer.model->spec().adapters) {
      if (adapter.name.starts_with("layer.0.")) {
        SCOPED_TRACE(adapter.name);
        expect_slope(layer.parameters.weight(adapter.a), layer.parameters.gradient(adapter.a));
        expect_slope(layer.parameters.weight(adapter.b), layer.parameters.gradient(adapter.b));
      }
    }
  }
}

TEST(Adapters, DropTheirInputsOnlyInTraining) {
  models::ModelConfig config = with_adapters("llama");
  config.dropout = 0;
  AdaptedLayer layer(config);
  const auto changes_with_the_step = [&] {
    const at::Tensor before = layer.forward();
    layer.context.step_key = layer.context.step_key.with(1);
    return !layer.forward().equal(before);
  };
  EXPECT_TRUE(changes_with_the_step());
  layer.context.training = false;
  EXPECT_FALSE(changes_with_the_step());
}

TEST(Adapters, LeaveTheBaseModelWhenTheyAreSwitchedOff) {
  AdaptedLayer adapted(with_adapters("gpt2"));
  AdaptedLayer base(awkward_model("gpt2"));
  base.x = adapted.x;
  const int bucket = base.model->spec().blocks[1].buckets.at(0);
  base.parameters.buffers(bucket) = adapted.parameters.buffers(bucket);
  EXPECT_FALSE(adapted.forward().allclose(base.forward()));
  adapted.context.uses_adapters = false;
  EXPECT_TRUE(adapted.forward().equal(base.forward()));
}

TEST(Adapters, StartWithAUniformAndBZero) {
  models::ModelConfig config = with_adapters("llama", std::vector<std::string>{"down_proj"});
  models::LoraConfig lora = config.lora.value_or(models::LoraConfig());
  lora.rank = 200;
  config.lora = lora;
  const auto model = models::build_model(config, Precision::fp32);
  const ModelSpec& spec = model->spec();
  TrainState state = initial_state(Layout(spec, {.stage_blocks = {spec.block_count()}}), 0, 0, 1);
  Parameters parameters(spec, {});
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    parameters.buffers(bucket).weights = state.weights()[bucket];
  }
  ASSERT_EQ(std::ssize(spec.adapters), config.layers);
  const at::Tensor a = parameters.weight(spec.adapters[0].a).mul(std::sqrt(config.mlp));
  EXPECT_NEAR(a.max().item<double>(), 1, 0.01);
  EXPECT_NEAR(a.min().item<double>(), -1, 0.01);
  EXPECT_NEAR(a.std().item<double>(), 1 / std::sqrt(3), 0.02);
  EXPECT_EQ(parameters.weight(spec.adapters[0].b).count_nonzero().item<int64_t>(), 0);
  EXPECT_EQ(spec.trained_parameter_count(), config.layers * 200 * (config.mlp + config.hidden));
}

TEST(Adapters, AndFrozenParametersGiveBlocksKindsOfTheirOwn) {
  models::ModelConfig config = with_adapters("llama", std::string(R"(.*\.[123]\.mlp\.up_proj)"));
  config.freeze = {"layer.3.*.lora_A"};
  const auto model = models::build_model(config, Precision::fp32);
  const auto kind = [&](int layer) { return model->spec().blocks[1 + layer].kind; };
  EXPECT_EQ(kind(0), kind(4));
  EXPECT_EQ(kind(1), kind(2));
  EXPECT_EQ(std::set<std::string>({"layer", kind(0), kind(1), kind(3)}).size(), 4);
}

}  // namespace
}  // namespace braid::parallel
