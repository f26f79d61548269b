#pragma once

#include "models/transformer.h"

namespace braid {

struct DecoderConfig {
  TransformerConfig layer;
  int64_t layers = 0;
  int64_t vocab = 0;
  int64_t sequence = 0;
  int64_t learned_positions = 0;
  bool tie_embeddings = false;
};

/// A model that predicts each next token: an embedding block, the layers, and a head block that ends in
/// the loss. It reads the fields "tokens" and "targets".
std::unique_ptr<Model> decoder(const DecoderConfig& config, Precision precision);

}  // namespace braid
