// Mixtral: Mistral with a mixture of experts as each layer's MLP.
#include "models/common/expert_layers.h"

namespace braid::models {
namespace {

void build_mixtral(Model& model, const ModelConfig& config) {
  TransformerConfig layer = with_experts(llama_like_layer(config), experts_of(config));
  layer.attention.window = config.window;
  build_llama_like(model, config, layer);
}

ModelConfig mixtral_preset(int64_t layers, int64_t hidden, int64_t mlp, int64_t positions) {
  ModelConfig model{.layers = layers,
                    .hidden = hidden,
                    .heads = hidden / 128,
                    .kv_heads = 8,
                    .vocab = 32000,
                    .sequence = 4096,
                    .mlp = mlp,
                    .positions = positions};
  model.own<RopeKeys>().theta = 1e6;
  model.own<ExpertKeys>() = {.experts = 8, .active_experts = 2};
  return model;
}

void map_mixtral_config(ConfigMapper& keys, ModelConfig& model) {
  keys.aliases({{"num_experts", "num_local_experts"}});
  map_llama_like_config(keys, model,
                        {.vocab = 32000,
                         .positions = 131072,
                         .mlp = 14336,
                         .kv_heads = 8,
                         .norm_eps = 1e-5,
                         .rope = {.theta = 1e6}});
  map_expert_config(keys, model, "num_local_experts", {.experts = 8, .active_experts = 2});
  keys.optional_size("sliding_window", model.window);
  double noise = 0;
  keys.rate("router_jitter_noise", noise, 0);
  if (noise > 0) {
    throw keys.invalid("router_jitter_noise",
                       "0. Only training uses that noise, so set it to 0 in a copy of the model's folder");
  }
  keys.require("attention_bias", false);
  keys.require("layer_types", nullptr);
}

TensorNames mixtral_tensor_names(const ModelConfig& config) {
  TensorNames names = llama_like_tensor_names(config);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    add_expert_names(names, layer, "block_sparse_moe", {"w1", "w3", "w2"});
  }
  return names;
}

}  // namespace

Family mixtral_family() {
  return {.name = "mixtral",
          .task = Task::next_token,
          .keys = llama_like_keys(expert_keys({common_key("window")})),
          .validate = validate_experts,
          .build = build_mixtral,
          .presets = {{"mixtral-8x7b", mixtral_preset(32, 4096, 14336, 32768)},
                      {"mixtral-8x22b", mixtral_preset(56, 6144, 16384, 65536)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"MixtralForCausalLM"},
                                             .map_config = map_mixtral_config,
                                             .tensor_names = mixtral_tensor_names}};
}

}  // namespace braid::models
