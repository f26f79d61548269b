// The body that Gemma 2 and 3 share. It is Llama's with GeGLU, scaled embeddings, norms that multiply by 1 +
// w both before and after each sublayer, and a sliding window in all but every Nth layer.
#pragma once

#include "models/common/llama_like.h"

namespace braid::models {

struct GemmaKeys {
  int64_t global_every = 0;
  int64_t query_scalar = 0;
  double logit_cap = -1;
};

/// The defaults that differ between the two, in a job and in transformers alike.
struct GemmaDefaults {
  int global_every = 0;
  double logit_cap = 0;
  double rope_theta = 10000;
};

/// The values of a key that is a soft cap, or 0 for none.
inline constexpr ModelKey::Real soft_cap_values{.min = 0, .max = 1e9};

/// `more` is as for `transformer_keys`.
std::vector<ModelKey> gemma_like_keys(const GemmaDefaults& defaults, const std::vector<ModelKey>& more);

/// A layer that attends to the whole sequence, for a variant to change.
TransformerConfig gemma_like_layer(const ModelConfig& config);
/// The other layers are `local`, which this gives the sliding window.
void build_gemma_like(Model& model, const ModelConfig& config, const TransformerConfig& global,
                      TransformerConfig local);

/// `sizes` needs only what differs between the two config classes. `global_every` is what the file implies if
/// it has no `layer_types`.
void map_gemma_like_config(ConfigMapper& keys, ModelConfig& model, LlamaLikeDefaults sizes,
                           const GemmaDefaults& defaults);
TensorNames gemma_like_tensor_names(const ModelConfig& config);

}  // namespace braid::models
