// Mistral: Llama with an optional sliding window.
#include "models/common/llama_like.h"

namespace braid::models {
namespace {

void build_mistral(Model& model, const ModelConfig& config) {
  TransformerConfig layer = llama_like_layer(config);
  layer.attention.window = config.window;
  build_llama_like(model, config, layer);
}

void map_mistral_config(ConfigMapper& keys, ModelConfig& model) {
  map_llama_like_config(keys, model, {.vocab = 32000, .positions = 131072, .mlp = 14336, .kv_heads = 8});
  keys.optional_size("sliding_window", model.window, 4096);
  keys.require("attention_bias", false);
  keys.require("layer_types", nullptr);
}

}  // namespace

Family mistral_family() {
  return {.name = "mistral",
          .task = Task::next_token,
          .keys = llama_like_keys({common_key("window")}),
          .build = build_mistral,
          .hugging_face = HuggingFaceAdapter{.classes = {"MistralForCausalLM"},
                                             .map_config = map_mistral_config,
                                             .tensor_names = llama_like_tensor_names}};
}

}  // namespace braid::models
