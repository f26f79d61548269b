// Granite's dense models: Llama with constant factors on the embeddings, the attention scores, the residual
// branches and the logits.
#include <cmath>

#include "models/common/llama_like.h"

namespace braid::models {
namespace {

struct GraniteKeys {
  double attention_multiplier = 0;
  double embedding_multiplier = 0;
  double residual_multiplier = 0;
  double logits_scaling = 0;
};

std::vector<ModelKey> granite_keys() {
  const auto factor = [](const char* name, double GraniteKeys::* field, const ModelDefault& default_value,
                         const char* help) {
    return ModelKey{
        .name = name, .field = field, .type = ModelKey::Real(), .default_value = default_value, .help = help};
  };
  const auto usual_scale = [](const ModelConfig& model) {
    return 1 / std::sqrt(static_cast<double>(model.head_size));
  };
  return llama_like_keys({
      factor("attention_multiplier", &GraniteKeys::attention_multiplier, usual_scale,
             "What the attention scores are multiplied by"),
      factor("embedding_multiplier", &GraniteKeys::embedding_multiplier, 1.0,
             "What the embeddings are multiplied by"),
      factor("residual_multiplier", &GraniteKeys::residual_multiplier, 1.0,
             "What each sublayer's output is multiplied by"),
      factor("logits_scaling", &GraniteKeys::logits_scaling, 1.0, "What the logits are divided by"),
  });
}

void build_granite(Model& model, const ModelConfig& config) {
  const GraniteKeys granite = config.own<GraniteKeys>();
  TransformerConfig layer = llama_like_layer(config);
  layer.attention.scales = false;
  layer.attention.score_multiplier = granite.attention_multiplier;
  layer.residual_multiplier = granite.residual_multiplier;
  build_decoder(model, config,
                {.layers = {{"layer", layer}},
                 .learns_positions = false,
                 .embedding_multiplier = granite.embedding_multiplier,
                 .logit_multiplier = 1 / granite.logits_scaling});
}

ModelConfig granite_preset(int64_t hidden, int64_t mlp, double logits_scaling) {
  ModelConfig model{.layers = 40,
                    .hidden = hidden,
                    .heads = 32,
                    .kv_heads = 8,
                    .vocab = 49159,
                    .sequence = 4096,
                    .mlp = mlp,
                    .tie_embeddings = true,
                    .positions = 131072};
  model.own<RopeKeys>().theta = 1e7;
  model.own<GraniteKeys>() = {
      .attention_multiplier = static_cast<double>(model.heads) / static_cast<double>(hidden),
      .embedding_multiplier = 12,
      .residual_multiplier = 0.22,
      .logits_scaling = logits_scaling};
  return model;
}

void map_granite_config(ConfigMapper& keys, ModelConfig& model) {
  map_llama_like_config(keys, model, {.vocab = 32000, .positions = 2048, .mlp = 11008});
  GraniteKeys& granite = model.own<GraniteKeys>();
  keys.number("attention_multiplier", granite.attention_multiplier, 1);
  keys.number("embedding_multiplier", granite.embedding_multiplier, 1);
  keys.number("residual_multiplier", granite.residual_multiplier, 1);
  keys.number("logits_scaling", granite.logits_scaling, 1);
  keys.require("attention_bias", false);
  keys.require("layer_types", nullptr);
}

}  // namespace

Family granite_family() {
  return {.name = "granite",
          .task = Task::next_token,
          .keys = granite_keys(),
          .build = build_granite,
          .presets = {{"granite-3.3-2b", granite_preset(2048, 8192, 8)},
                      {"granite-3.3-8b", granite_preset(4096, 12800, 16)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"GraniteForCausalLM"},
                                             .map_config = map_granite_config,
                                             .tensor_names = llama_like_tensor_names}};
}

}  // namespace braid::models
