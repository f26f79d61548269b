// Gemma 2: soft caps on the attention scores and the logits, and a sliding window in every other layer.
#include "models/common/gemma_like.h"

namespace braid::models {
namespace {

struct Gemma2Keys {
  double attention_cap = -1;
};

constexpr GemmaDefaults gemma2_defaults{.global_every = 2, .logit_cap = 30};

std::vector<ModelKey> gemma2_keys() {
  return gemma_like_keys(gemma2_defaults, {{.name = "attention_cap",
                                            .field = &Gemma2Keys::attention_cap,
                                            .type = soft_cap_values,
                                            .default_value = 50.0,
                                            .profile = ProfileEffect::zero_or_not,
                                            .help = "The soft cap on the attention scores, or 0 for none"}});
}

void build_gemma2(Model& model, const ModelConfig& config) {
  TransformerConfig layer = gemma_like_layer(config);
  layer.attention.soft_cap = config.own<Gemma2Keys>().attention_cap;
  build_gemma_like(model, config, layer, layer);
}

Presets gemma2_presets() {
  const auto shape = [](int64_t layers, int64_t hidden, int64_t heads, int64_t head_size, int64_t mlp) {
    return ModelConfig{.layers = layers,
                       .hidden = hidden,
                       .heads = heads,
                       .kv_heads = heads / 2,
                       .vocab = 256000,
                       .sequence = 4096,
                       .mlp = mlp,
                       .positions = 8192,
                       .head_size = head_size};
  };
  ModelConfig largest = shape(46, 4608, 32, 128, 36864);
  largest.own<GemmaKeys>().query_scalar = 144;
  return {{"gemma-2-2b", shape(26, 2304, 8, 256, 9216)},
          {"gemma-2-9b", shape(42, 3584, 16, 256, 14336)},
          {"gemma-2-27b", largest}};
}

void map_gemma2_config(ConfigMapper& keys, ModelConfig& model) {
  map_gemma_like_config(keys, model, {.vocab = 256000, .positions = 8192}, gemma2_defaults);
  keys.optional_number("attn_logit_softcapping", model.own<Gemma2Keys>().attention_cap, 50.0);
}

}  // namespace

Family gemma2_family() {
  return {.name = "gemma2",
          .task = Task::next_token,
          .keys = gemma2_keys(),
          .build = build_gemma2,
          .presets = gemma2_presets(),
          .hugging_face = HuggingFaceAdapter{.classes = {"Gemma2ForCausalLM"},
                                             .map_config = map_gemma2_config,
                                             .tensor_names = gemma_like_tensor_names}};
}

}  // namespace braid::models
