#include "models/common/granite_like.h"

#include <cmath>

namespace braid::models {

std::vector<ModelKey> granite_like_keys(const std::vector<ModelKey>& more) {
  const auto factor = [](const char* name, double GraniteKeys::* field, const ModelDefault& default_value,
                         const char* help) {
    return ModelKey{
        .name = name, .field = field, .type = ModelKey::Real(), .default_value = default_value, .help = help};
  };
  const auto usual_scale = [](const ModelConfig& model) {
    return 1 / std::sqrt(static_cast<double>(model.head_size));
  };
  std::vector<ModelKey> keys = {
      factor("attention_multiplier", &GraniteKeys::attention_multiplier, usual_scale,
             "What the attention scores are multiplied by"),
      factor("embedding_multiplier", &GraniteKeys::embedding_multiplier, 1.0,
             "What the embeddings are multiplied by"),
      factor("residual_multiplier", &GraniteKeys::residual_multiplier, 1.0,
             "What each sublayer's output is multiplied by"),
      factor("logits_scaling", &GraniteKeys::logits_scaling, 1.0, "What the logits are divided by"),
  };
  keys.insert(keys.end(), more.begin(), more.end());
  return llama_like_keys(keys);
}

void build_granite_like(Model& model, const ModelConfig& config, TransformerConfig layer) {
  const GraniteKeys granite = config.own<GraniteKeys>();
  layer.attention.scales = false;
  layer.attention.score_multiplier = granite.attention_multiplier;
  layer.residual_multiplier = granite.residual_multiplier;
  build_decoder(model, config,
                {.layers = {{"layer", layer}},
                 .learns_positions = false,
                 .embedding_multiplier = granite.embedding_multiplier,
                 .logit_multiplier = 1 / granite.logits_scaling});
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

}  // namespace braid::models
