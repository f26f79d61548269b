// Llama: rotary positions, grouped-query attention, RMSNorm, SwiGLU, and no biases.
#include "models/decoder.h"
#include "models/families.h"
#include "support/error.h"

namespace braid {

std::unique_ptr<Model> llama(const ModelConfig& config, Precision precision) {
  if (config.hidden / config.heads % 2 != 0) {
    throw bad_input(
        "model.hidden / model.heads is {}, but rotary positions turn pairs of features; make it even",
        config.hidden / config.heads);
  }
  const TransformerConfig layer{
      .attention = {.hidden = config.hidden,
                    .heads = config.heads,
                    .kv_heads = config.kv_heads,
                    .rotary_base = config.rope_theta,
                    .dropout = config.dropout},
      .norm = {.centered = false, .epsilon = config.norm_eps},
      // Three matrices of 8/3 the width hold as many weights as GPT-2's two of four times the width.
      .mlp = config.mlp.value_or(round_up(config.hidden * 8 / 3, 64)),
      .activation = Activation::swiglu,
      .input = {.bias = false, .deviation = 0.02F},
      .output = {.bias = false, .deviation = 0.02F},
  };
  return decoder({.layer = layer,
                  .layers = config.layers,
                  .vocab = config.vocab,
                  .sequence = config.sequence,
                  .tie_embeddings = config.tie_embeddings.value_or(false)},
                 precision);
}

}  // namespace braid
