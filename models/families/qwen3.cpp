// Qwen3's dense models: Llama with an RMSNorm of each query and key head.
#include "models/common/llama_like.h"

namespace braid::models {
namespace {

void build_qwen3(Model& model, const ModelConfig& config) {
  TransformerConfig layer = llama_like_layer(config);
  layer.attention.head_norm = layer.norm;
  build_llama_like(model, config, layer);
}

ModelConfig qwen3_preset(int64_t layers, int64_t hidden, int64_t heads, int64_t mlp, bool is_tied) {
  ModelConfig model{.layers = layers,
                    .hidden = hidden,
                    .heads = heads,
                    .kv_heads = 8,
                    .vocab = 151936,
                    .sequence = 4096,
                    .mlp = mlp,
                    .tie_embeddings = is_tied,
                    .positions = 40960,
                    .head_size = 128};
  model.own<RopeKeys>().theta = 1e6;
  return model;
}

void map_qwen3_config(ConfigMapper& keys, ModelConfig& model) {
  map_llama_like_config(
      keys, model, {.vocab = 151936, .positions = 32768, .mlp = 22016, .kv_heads = 32, .head_size = 128});
  keys.require("attention_bias", false);
  keys.require("use_sliding_window", false);
  keys.require("layer_types", std::vector<std::string>(model.layers, "full_attention"));
}

TensorNames qwen3_tensor_names(const ModelConfig& config) {
  TensorNames names = llama_like_tensor_names(config);
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"attention.q_norm", "self_attn.q_norm"}, {"attention.k_norm", "self_attn.k_norm"}});
  return names;
}

}  // namespace

Family qwen3_family() {
  return {.name = "qwen3",
          .task = Task::next_token,
          .keys = llama_like_keys({common_key("norm_eps", 1e-6)}),
          .build = build_qwen3,
          .presets = {{"qwen3-0.6b", qwen3_preset(28, 1024, 16, 3072, /*is_tied=*/true)},
                      {"qwen3-1.7b", qwen3_preset(28, 2048, 16, 6144, /*is_tied=*/true)},
                      {"qwen3-4b", qwen3_preset(36, 2560, 32, 9728, /*is_tied=*/true)},
                      {"qwen3-8b", qwen3_preset(36, 4096, 32, 12288, /*is_tied=*/false)},
                      {"qwen3-14b", qwen3_preset(40, 5120, 40, 17408, /*is_tied=*/false)},
                      {"qwen3-32b", qwen3_preset(64, 5120, 64, 25600, /*is_tied=*/false)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"Qwen3ForCausalLM"},
                                             .map_config = map_qwen3_config,
                                             .tensor_names = qwen3_tensor_names}};
}

}  // namespace braid::models
