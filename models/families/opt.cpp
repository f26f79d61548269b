// OPT: ReLU, and positions that start at row 2. The 350M size is post-norm, and has narrow embeddings.
#include "models/common/decoder.h"

namespace braid {
namespace {

void complete_opt(ModelConfig& config) {
  if (config.activation.empty()) {
    config.activation = "relu";
  }
  if (config.embedding_dropout < 0) {
    config.embedding_dropout = 0;
  }
}

void build_opt(Model& model, const ModelConfig& config) {
  build_decoder(model, config, {.layers = {{"layer", usual_layer(config)}}, .unused_positions = 2});
}

}  // namespace

Family opt() {
  return {"opt", Task::next_token, {"post_norm", "embedding_size", "pad_token"}, complete_opt, build_opt};
}

}  // namespace braid
