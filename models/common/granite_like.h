// The body that Granite's families share: Llama with constant factors on the embeddings, the attention
// scores, the residual branches and the logits.
#pragma once

#include "models/common/llama_like.h"

namespace braid::models {

struct GraniteKeys {
  double attention_multiplier = 0;
  double embedding_multiplier = 0;
  double residual_multiplier = 0;
  double logits_scaling = 0;
};

/// `more` is as for `transformer_keys`.
std::vector<ModelKey> granite_like_keys(const std::vector<ModelKey>& more = {});

/// A decoder whose layers are all `layer`, with those factors.
void build_granite_like(Model& model, const ModelConfig& config, TransformerConfig layer);

void map_granite_config(ConfigMapper& keys, ModelConfig& model);

}  // namespace braid::models
