// Granite's dense models.
#include "models/common/granite_like.h"

namespace braid::models {
namespace {

void build_granite(Model& model, const ModelConfig& config) {
  build_granite_like(model, config, llama_like_layer(config));
}

ModelConfig granite_preset(int64_t hidden, int64_t mlp, double logits_scaling) {
  ModelConfig model{.layers = 40,
                    .hidden = hidden,
                    .heads = 32,
                    .kv_heads = 8,
                    .vocab = 49159,
                    .sequence = 4096,
                    .mlp = mlp,
                    .tie_embeddings = true,
                    .positions = 131072};
  model.own<RopeKeys>().theta = 1e7;
  model.own<GraniteKeys>() = {
      .attention_multiplier = static_cast<double>(model.heads) / static_cast<double>(hidden),
      .embedding_multiplier = 12,
      .residual_multiplier = 0.22,
      .logits_scaling = logits_scaling};
  return model;
}

}  // namespace

Family granite_family() {
  return {.name = "granite",
          .task = Task::next_token,
          .keys = granite_like_keys(),
          .build = build_granite,
          .presets = {{"granite-3.3-2b", granite_preset(2048, 8192, 8)},
                      {"granite-3.3-8b", granite_preset(4096, 12800, 16)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"GraniteForCausalLM"},
                                             .map_config = map_granite_config,
                                             .tensor_names = llama_like_tensor_names}};
}

}  // namespace braid::models
