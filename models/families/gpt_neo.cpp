// GPT-Neo: like GPT-2, but its scores are not scaled, q, k and v have no bias, and every second layer sees
// only a window.
#include "models/common/decoder.h"

namespace braid {
namespace {

void complete_gpt_neo(ModelConfig& config) {
  if (config.window == 0) {
    config.window = 256;
  }
}

void build_gpt_neo(Model& model, const ModelConfig& config) {
  TransformerConfig global = usual_layer(config);
  global.attention.scales = false;
  global.attention.input.bias = false;
  TransformerConfig local = global;
  local.attention.window = config.window;
  build_decoder(model, config, {.layers = {{"layer", global}, {"local layer", local}}});
}

}  // namespace

Family gpt_neo() { return {"gpt_neo", Task::next_token, {"window"}, complete_gpt_neo, build_gpt_neo}; }

}  // namespace braid
