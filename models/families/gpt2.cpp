// GPT-2: learned positions, LayerNorm, GELU, biases, and a head tied to the embedding.
#include <cmath>

#include "models/common/decoder.h"

namespace braid {
namespace {

void build_gpt2(Model& model, const ModelConfig& config) {
  TransformerConfig layer = usual_layer(config);
  // Each layer writes to the residual stream twice. Starting those weights smaller keeps its size steady.
  layer.down.deviation /= std::sqrt(2.0F * static_cast<float>(config.layers));
  layer.attention.output = layer.down;
  build_decoder(model, config, {.layers = {{"layer", layer}}});
}

}  // namespace

Family gpt2() {
  return {.name = "gpt2", .task = Task::next_token, .keys = {"kv_heads"}, .build = build_gpt2};
}

}  // namespace braid
