// A decoder-only language model, which the causal families build from their layers.
#pragma once

#include "models/common/text.h"

namespace braid::models {

struct DecoderConfig {
  /// The layers cycle through these. Each has the name of its kind, as `Model::add` takes it.
  std::vector<std::pair<std::string, TransformerConfig>> layers;
  bool learns_positions = true;
  int64_t unused_positions = 0;  ///< Rows at the start of the position table.
  int64_t embedding_size = 0;    ///< If it is neither zero nor `hidden`, projections lead in and out.
  double embedding_multiplier = 1;
  double logit_multiplier = 1;
  double logit_cap = 0;  ///< If over 0, a soft cap on the logits, after their multiplier.
};

/// Builds a model that predicts each next token: an embedding block, the layers, and a head block that ends
/// in the loss.
void build_decoder(Model& model, const ModelConfig& config, const DecoderConfig& decoder);

}  // namespace braid::models
