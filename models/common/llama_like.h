// The body that Llama and its variants share: rotary positions (RoPE), grouped-query attention, RMSNorm,
// SwiGLU, and no biases.
#pragma once

#include "models/common/decoder.h"
#include "models/common/rope_config.h"

namespace braid::models {

/// `more` is as for `transformer_keys`.
std::vector<ModelKey> llama_like_keys(const std::vector<ModelKey>& more = {});

/// Llama's layer, for a variant to change.
TransformerConfig llama_like_layer(const ModelConfig& config);
/// A decoder whose layers are all `layer`.
void build_llama_like(Model& model, const ModelConfig& config, const TransformerConfig& layer);

/// What differs between transformers' config classes, which is mostly their defaults.
struct LlamaLikeDefaults {
  int64_t vocab = 0;
  int64_t positions = 0;
  int64_t mlp = 0;
  std::optional<int64_t> kv_heads;
  int64_t hidden = 4096;
  int64_t layers = 32;
  int64_t heads = 32;
  std::optional<int64_t> head_size;
  std::optional<int64_t> pad_token;
  double norm_eps = 1e-6;
  bool ties_embeddings = false;
  std::string activation_key = "hidden_act";
  std::string activation = "swiglu";
  RopeConfigClass rope;
};

void map_llama_like_config(ConfigMapper& keys, ModelConfig& model, const LlamaLikeDefaults& defaults);
TensorNames llama_like_tensor_names(const ModelConfig& config);

}  // namespace braid::models
