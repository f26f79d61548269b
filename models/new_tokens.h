// What `model.add_tokens` changes in one of Braid's text models.
#pragma once

#include <algorithm>

#include "models/config.h"
#include "parallel/plan/spec.h"

namespace braid::models {

/// Whether it has a row for each token: the embedding, or the output layer's weight or bias.
inline bool has_row_per_token(const ParameterSpec& parameter) {
  return parameter.name == "embedding.tokens.weight" || parameter.name == "head.output.weight" ||
         parameter.name == "head.output.bias";
}

/// The vocabulary grows only if its spare rows cannot hold them.
inline void add_tokens(ModelConfig& config, data::NewTokens tokens) {
  config.vocab = std::max(config.vocab, tokens.ids().end);
  config.new_tokens = std::move(tokens);
}

}  // namespace braid::models
