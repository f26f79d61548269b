// Llama: rotary positions, grouped-query attention, RMSNorm, SwiGLU, and no biases. Qwen2 adds a bias to q, k
// and v, and Mistral may see only a window.
#include "models/common/decoder.h"
#include "support/error.h"

namespace braid {
namespace {

void complete_llama(ModelConfig& config) {
  // Three matrices of 8/3 the width hold as many weights as GPT-2's two of four times the width.
  if (config.mlp == 0) {
    config.mlp = round_up(config.hidden * 8 / 3, 64);
  }
  if (config.activation.empty()) {
    config.activation = "swiglu";
  }
  config.tie_embeddings = config.tie_embeddings.value_or(false);
}

void build_llama(Model& model, const ModelConfig& config) {
  if (config.rope_high_turns <= config.rope_low_turns) {
    throw bad_input("model.rope_high_turns is {}, but it must exceed model.rope_low_turns",
                    config.rope_high_turns);
  }
  TransformerConfig layer = usual_layer(config);
  layer.norm.centered = false;
  layer.up.bias = layer.down.bias = layer.attention.output.bias = false;
  layer.attention.input.bias = config.family == "qwen2";
  layer.attention.window = config.window;
  layer.attention.rotary = {config.rope_theta, config.rope_factor, config.rope_original_positions,
                            config.rope_low_turns, config.rope_high_turns};
  build_decoder(model, config, {.layers = {{"layer", layer}}, .learns_positions = false});
}

Family variant(const char* name) {
  return {name,
          Task::next_token,
          {"kv_heads", "head_size", "pad_token", "rope_theta", "rope_factor", "rope_original_positions",
           "rope_low_turns", "rope_high_turns"},
          complete_llama,
          build_llama};
}

}  // namespace

Family llama() { return variant("llama"); }

Family qwen2() { return variant("qwen2"); }

Family mistral() {
  Family family = variant("mistral");
  family.keys.emplace_back("window");
  return family;
}

}  // namespace braid
