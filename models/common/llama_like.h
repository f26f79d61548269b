// The body that Llama and its variants share: rotary positions (RoPE), grouped-query attention, RMSNorm,
// SwiGLU, and no biases.
#pragma once

#include "models/common/decoder.h"

namespace braid::models {

/// The keys whose names start with `rope_`.
struct RopeKeys {
  double theta = 0;
  double factor = 0;
  int64_t original_positions = 0;
  double low_turns = 0;
  double high_turns = 0;
};

/// `more` is as for `transformer_keys`.
std::vector<ModelKey> llama_like_keys(const std::vector<ModelKey>& more = {});

/// Llama's layer, for a variant to change.
TransformerConfig llama_like_layer(const ModelConfig& config);
/// A decoder whose layers are all `layer`.
void build_llama_like(Model& model, const ModelConfig& config, const TransformerConfig& layer);

/// The defaults that differ between transformers' config classes.
struct LlamaLikeDefaults {
  int64_t vocab = 0;
  int64_t positions = 0;
  int64_t mlp = 0;
  std::optional<int64_t> kv_heads;
};

void map_llama_like_config(ConfigMapper& keys, ModelConfig& model, const LlamaLikeDefaults& defaults);
TensorNames llama_like_tensor_names(const ModelConfig& config);

}  // namespace braid::models
