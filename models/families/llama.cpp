// Llama 2 and 3.
#include "models/common/llama_like.h"

namespace braid::models {
namespace {

void build_llama(Model& model, const ModelConfig& config) {
  build_llama_like(model, config, llama_like_layer(config));
}

// Zero `kv_heads` leaves that key at its default.
ModelConfig llama_2_preset(int64_t layers, int64_t hidden, int64_t kv_heads, int64_t mlp) {
  return {.layers = layers,
          .hidden = hidden,
          .heads = hidden / 128,
          .kv_heads = kv_heads,
          .vocab = 32000,
          .sequence = 4096,
          .mlp = mlp};
}

ModelConfig llama_3_preset(int64_t layers, int64_t hidden, int64_t mlp) {
  ModelConfig model = llama_2_preset(layers, hidden, 8, mlp);
  model.vocab = 128256;
  model.sequence = 8192;
  model.own<RopeKeys>().theta = 500000;
  return model;
}

void map_llama_config(ConfigMapper& keys, ModelConfig& model) {
  map_llama_like_config(keys, model, {.vocab = 32000, .positions = 2048, .mlp = 11008});
  keys.require("attention_bias", false);
  keys.require("layer_types", nullptr);
}

}  // namespace

Family llama_family() {
  return {.name = "llama",
          .task = Task::next_token,
          .keys = llama_like_keys(),
          .build = build_llama,
          .presets = {{"llama-2-7b", llama_2_preset(32, 4096, 0, 11008)},
                      {"llama-2-13b", llama_2_preset(40, 5120, 0, 13824)},
                      {"llama-2-70b", llama_2_preset(80, 8192, 8, 28672)},
                      {"llama-3-8b", llama_3_preset(32, 4096, 14336)},
                      {"llama-3-70b", llama_3_preset(80, 8192, 28672)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"LlamaForCausalLM", "LLaMAForCausalLM"},
                                             .map_config = map_llama_config,
                                             .tensor_names = llama_like_tensor_names}};
}

}  // namespace braid::models
