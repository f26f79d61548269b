// Phi-3, which Phi-3.5, Phi-4 and Phi-4-mini are too: Llama with an optional sliding window and partial
// rotary positions. Its files fuse q, k and v into one tensor, and the MLP's gate and up into another.
#include "models/common/llama_like.h"

namespace braid::models {
namespace {

std::vector<ModelKey> phi3_keys() {
  return llama_like_keys({common_key("window"),
                          {.name = "rope_fraction",
                           .field = &RopeKeys::fraction,
                           .type = ModelKey::Real{.max = 1},
                           .profile = ProfileEffect::none,
                           .help = "How much of each head the rotary positions turn"}});
}

void build_phi3(Model& model, const ModelConfig& config) {
  TransformerConfig layer = llama_like_layer(config);
  layer.attention.window = config.window;
  build_llama_like(model, config, layer);
}

// Phi-4-mini's lacks the LongRoPE factors, which change no cost.
Presets phi3_presets() {
  const ModelConfig mini{.layers = 32,
                         .hidden = 3072,
                         .heads = 32,
                         .vocab = 32064,
                         .sequence = 4096,
                         .mlp = 8192,
                         .window = 2047};
  const ModelConfig medium{.layers = 40,
                           .hidden = 5120,
                           .heads = 40,
                           .kv_heads = 10,
                           .vocab = 32064,
                           .sequence = 4096,
                           .mlp = 17920,
                           .window = 2047};
  ModelConfig phi_4{.layers = 40,
                    .hidden = 5120,
                    .heads = 40,
                    .kv_heads = 10,
                    .vocab = 100352,
                    .sequence = 4096,
                    .mlp = 17920,
                    .positions = 16384};
  phi_4.own<RopeKeys>().theta = 250000;
  ModelConfig phi_4_mini{.layers = 32,
                         .hidden = 3072,
                         .heads = 24,
                         .kv_heads = 8,
                         .vocab = 200064,
                         .sequence = 4096,
                         .mlp = 8192,
                         .tie_embeddings = true};
  phi_4_mini.own<RopeKeys>().fraction = 0.75;
  return {{"phi-3-mini", mini}, {"phi-3-medium", medium}, {"phi-4", phi_4}, {"phi-4-mini", phi_4_mini}};
}

void map_phi3_config(ConfigMapper& keys, ModelConfig& model) {
  // The first files called LongRoPE "su" or "yarn".
  const RopeConfigClass rope{
      .types = {{"default", "default"}, {"longrope", "longrope"}, {"su", "longrope"}, {"yarn", "longrope"}},
      .type_key = "type",
      .original_positions = 4096,
      .has_fraction = true};
  map_llama_like_config(keys, model,
                        {.vocab = 32064,
                         .positions = 4096,
                         .mlp = 8192,
                         .hidden = 3072,
                         .pad_token = 32000,
                         .norm_eps = 1e-5,
                         .rope = rope});
  keys.optional_size("sliding_window", model.window);
  keys.rate("resid_pdrop", model.dropout, 0);
  keys.rate("embd_pdrop", model.embedding_dropout, 0);
  keys.require("attention_bias", false);
  keys.require("lm_head_bias", false);
  keys.require("full_attn_mod", 1);
  keys.require("interpolate_factor", 1);
  keys.require("layer_types", nullptr);
}

TensorNames phi3_tensor_names(const ModelConfig& config) {
  TensorNames names = llama_like_tensor_names(config);
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"attention.q", "self_attn.qkv_proj"},
                    {"attention.k", "self_attn.qkv_proj"},
                    {"attention.v", "self_attn.qkv_proj"},
                    {"mlp.gate", "mlp.gate_up_proj"},
                    {"mlp.up", "mlp.gate_up_proj"}});
  return names;
}

}  // namespace

Family phi3_family() {
  return {.name = "phi3",
          .aliases = {"phi4"},
          .task = Task::next_token,
          .keys = phi3_keys(),
          .build = build_phi3,
          .presets = phi3_presets(),
          .hugging_face = HuggingFaceAdapter{.classes = {"Phi3ForCausalLM"},
                                             .map_config = map_phi3_config,
                                             .tensor_names = phi3_tensor_names,
                                             .adopted_modules = {"configuration_phi3", "modeling_phi3"}}};
}

}  // namespace braid::models
