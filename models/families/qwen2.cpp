// Qwen2: Llama with a bias on q, k and v.
#include "models/common/llama_like.h"

namespace braid::models {
namespace {

void build_qwen2(Model& model, const ModelConfig& config) {
  TransformerConfig layer = llama_like_layer(config);
  layer.attention.input.bias = true;
  build_llama_like(model, config, layer);
}

void map_qwen2_config(ConfigMapper& keys, ModelConfig& model) {
  map_llama_like_config(keys, model, {.vocab = 151936, .positions = 32768, .mlp = 22016, .kv_heads = 32});
  keys.require("use_sliding_window", false);
  keys.require("layer_types", std::vector<std::string>(model.layers, "full_attention"));
}

}  // namespace

Family qwen2_family() {
  return {.name = "qwen2",
          .task = Task::next_token,
          .keys = llama_like_keys(),
          .build = build_qwen2,
          .hugging_face = HuggingFaceAdapter{.classes = {"Qwen2ForCausalLM"},
                                             .map_config = map_qwen2_config,
                                             .tensor_names = llama_like_tensor_names}};
}

}  // namespace braid::models
