// GraniteMoE: Granite with a mixture of experts as each layer's MLP.
#include "models/common/expert_layers.h"
#include "models/common/granite_like.h"

namespace braid::models {
namespace {

void build_granite_moe(Model& model, const ModelConfig& config) {
  build_granite_like(model, config, with_experts(llama_like_layer(config), experts_of(config)));
}

ModelConfig granite_moe_preset(int64_t layers, int64_t hidden, int64_t experts, double rope_theta) {
  ModelConfig model{.layers = layers,
                    .hidden = hidden,
                    .heads = hidden / 64,
                    .kv_heads = 8,
                    .vocab = 49152,
                    .sequence = 4096,
                    .mlp = 512,
                    .tie_embeddings = true,
                    .norm_eps = 1e-6,
                    .positions = 131072};
  model.own<RopeKeys>().theta = rope_theta;
  model.own<GraniteKeys>() = {.attention_multiplier = 1.0 / 64,
                              .embedding_multiplier = 12,
                              .residual_multiplier = 0.22,
                              .logits_scaling = 6};
  model.own<ExpertKeys>() = {.experts = experts, .active_experts = 8};
  return model;
}

void map_granite_moe_config(ConfigMapper& keys, ModelConfig& model) {
  map_granite_config(keys, model);
  map_expert_config(keys, model, "num_local_experts", {.experts = 8, .active_experts = 2});
}

// Its files stack the experts as Braid does.
TensorNames granite_moe_tensor_names(const ModelConfig& config) {
  TensorNames names = llama_like_tensor_names(config);
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"mlp.router", "block_sparse_moe.router.layer"},
                    {"mlp.experts.gate_up", "block_sparse_moe.input_linear"},
                    {"mlp.experts.down", "block_sparse_moe.output_linear"}});
  return names;
}

}  // namespace

Family granite_moe_family() {
  return {.name = "granitemoe",
          .task = Task::next_token,
          .keys = granite_like_keys(expert_keys()),
          .validate = validate_experts,
          .build = build_granite_moe,
          .presets = {{"granite-3.1-1b-a400m", granite_moe_preset(24, 1024, 32, 1.5e6)},
                      {"granite-3.1-3b-a800m", granite_moe_preset(32, 1536, 40, 1e7)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"GraniteMoeForCausalLM"},
                                             .map_config = map_granite_moe_config,
                                             .tensor_names = granite_moe_tensor_names}};
}

}  // namespace braid::models
