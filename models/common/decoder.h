#pragma once

#include "models/common/text.h"

namespace braid {

struct DecoderConfig {
  /// The layers take these in turn. Each has the name of its kind.
  std::vector<std::pair<std::string, TransformerConfig>> layers;
  bool learns_positions = true;
  int64_t unused_positions = 0;  ///< Rows at the start of their table.
};

/// Makes a model that predicts each next token: an embedding block, the layers, and a head block that ends in
/// the loss. Where the embeddings are narrower than the layers, it projects between them.
void build_decoder(Model& model, const ModelConfig& config, const DecoderConfig& decoder);

}  // namespace braid
