// GPT-2: learned positions, LayerNorm, GELU, biases, and a head tied to the embedding.
#include <cmath>

#include "models/decoder.h"
#include "models/families.h"

namespace braid {

std::unique_ptr<Model> gpt2(const ModelConfig& config, Precision precision) {
  // Each layer writes to the residual stream twice. Starting those weights smaller keeps its size steady.
  const float residual_deviation = 0.02F / std::sqrt(2.0F * static_cast<float>(config.layers));
  const TransformerConfig layer{
      .attention = {.hidden = config.hidden,
                    .heads = config.heads,
                    .kv_heads = config.kv_heads,
                    .dropout = config.dropout},
      .norm = {.centered = true, .epsilon = config.norm_eps},
      .mlp = config.mlp.value_or(4 * config.hidden),
      .activation = Activation::gelu,
      .input = {.bias = true, .deviation = 0.02F},
      .output = {.bias = true, .deviation = residual_deviation},
  };
  return decoder({.layer = layer,
                  .layers = config.layers,
                  .vocab = config.vocab,
                  .sequence = config.sequence,
                  .learned_positions = std::max(config.sequence, config.positions),
                  .tie_embeddings = config.tie_embeddings.value_or(true)},
                 precision);
}

}  // namespace braid
