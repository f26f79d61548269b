#include "models/common/expert_layers.h"

#include <algorithm>

#include "support/text.h"

namespace braid::models {
namespace {

constexpr int64_t max_experts = 1 << 14;
// A tenth of this, which is transformers' default, lets a small model's routing collapse from scratch.
constexpr double usual_balance_loss = 0.01;

}  // namespace

std::vector<ModelKey> expert_keys(const std::vector<ModelKey>& more) {
  std::vector<ModelKey> keys = {
      {.name = "experts",
       .field = &ExpertKeys::experts,
       .type = ModelKey::Integer{.max = max_experts},
       .default_value = 8,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of experts in each layer"},
      {.name = "active_experts",
       .field = &ExpertKeys::active_experts,
       .type = ModelKey::Integer{.max = max_experts},
       .default_value =
           [](const ModelConfig& model) { return std::min<int64_t>(2, model.own<ExpertKeys>().experts); },
       .help = "The number of experts that each token goes to"},
      {.name = "balance_loss",
       .field = &ExpertKeys::balance_loss,
       .type = ModelKey::Real{.min = 0, .max = 1},
       .default_value = usual_balance_loss,
       .on_resume = OnResume::may_change,
       .profile = ProfileEffect::none,
       .help = "The weight of the experts' load-balancing loss"},
  };
  keys.insert(keys.end(), more.begin(), more.end());
  return keys;
}

void validate_experts(const GivenModelKeys& given, ModelConfig& model) {
  const ModelConfig whole = completed(model);
  const ExpertKeys keys = whole.own<ExpertKeys>();
  if (keys.active_experts > keys.experts && given.has("active_experts")) {
    throw given.reject("active_experts",
                       fmt::format("the model has only {}", counted(keys.experts, "expert")));
  }
  if (keys.active_experts > keys.experts && given.has("experts")) {
    throw given.reject(
        "experts", fmt::format("each token goes to {}; lower model.active_experts too", keys.active_experts));
  }
  if (!is_gated(activation_named(whole.activation))) {
    throw given.reject("activation", "experts need a gated one; use swiglu or geglu");
  }
}

ExpertsConfig experts_of(const ModelConfig& config) {
  const ExpertKeys keys = config.own<ExpertKeys>();
  return {.hidden = config.hidden,
          .features = config.mlp,
          .experts = keys.experts,
          .active = keys.active_experts,
          .activation = activation_named(config.activation),
          .balance_loss = keys.balance_loss};
}

TransformerConfig with_experts(TransformerConfig layer, const ExpertsConfig& experts) {
  layer.make_mlp = [experts](const Scope& scope, const TransformerConfig& /*layer*/) {
    return MixtureOfExperts(scope, experts);
  };
  return layer;
}

void map_expert_config(ConfigMapper& keys, ModelConfig& model, const std::string& count_key,
                       ExpertKeys defaults) {
  ExpertKeys& own = model.own<ExpertKeys>();
  keys.size(count_key, own.experts, defaults.experts, max_experts);
  keys.size("num_experts_per_tok", own.active_experts, defaults.active_experts, own.experts);
  keys.rate("router_aux_loss_coef", own.balance_loss, 0.001);
}

void add_expert_names(TensorNames& names, int64_t layer, const std::string& module,
                      const std::array<std::string, 3>& gate_up_down) {
  const std::string ours = fmt::format("layer.{}.mlp", layer);
  const std::string theirs = fmt::format("model.layers.{}.{}", layer, module);
  const std::string in_memory = fmt::format("model.layers.{}.mlp", layer);
  names.modules[ours + ".router"] = theirs + ".gate";
  if (theirs != in_memory) {
    names.alternatives[theirs + ".gate.weight"] = {in_memory + ".gate.weight"};
  }
  names.modules[ours + ".experts.gate_up"] = names.modules[ours + ".experts.down"] = theirs + ".experts";
  const auto& [gate, up, down] = gate_up_down;
  names.experts[ours + ".experts.gate_up.weight"] = {.matrices = {gate, up},
                                                     .stacked = in_memory + ".experts.gate_up_proj"};
  names.experts[ours + ".experts.down.weight"] = {.matrices = {down},
                                                  .stacked = in_memory + ".experts.down_proj"};
}

}  // namespace braid::models
