// Gemma 3's language model: an RMSNorm of each query and key head, and five layers with a sliding window to
// each global one. Those have a rotary base of their own, and RoPE scaling applies only to the global layers.
#include "models/common/gemma_like.h"

namespace braid::models {
namespace {

constexpr GemmaDefaults gemma3_defaults{.global_every = 6, .rope_theta = 1e6};
constexpr double usual_local_theta = 10000;

std::vector<ModelKey> gemma3_keys() {
  return gemma_like_keys(gemma3_defaults,
                         {{.name = "rope_local_theta",
                           .field = &RopeKeys::local_theta,
                           .type = ModelKey::Real(),
                           .default_value = usual_local_theta,
                           .profile = ProfileEffect::none,
                           .help = "The base of the rotary frequencies in layers with a window"}});
}

void build_gemma3(Model& model, const ModelConfig& config) {
  TransformerConfig global = gemma_like_layer(config);
  global.attention.head_norm = global.norm;
  TransformerConfig local = global;
  local.attention.rotary = Rotary{.base = config.own<RopeKeys>().local_theta};
  build_gemma_like(model, config, global, local);
}

ModelConfig small_gemma3_preset(int64_t layers, int64_t hidden, int64_t mlp) {
  return {.layers = layers,
          .hidden = hidden,
          .heads = 4,
          .kv_heads = 1,
          .vocab = 262144,
          .sequence = 4096,
          .mlp = mlp,
          .positions = 32768,
          .head_size = 256,
          .window = 512};
}

ModelConfig large_gemma3_preset(int64_t layers, int64_t hidden, int64_t heads, int64_t head_size,
                                int64_t query_scalar) {
  ModelConfig model{.layers = layers,
                    .hidden = hidden,
                    .heads = heads,
                    .kv_heads = heads / 2,
                    .vocab = 262208,
                    .sequence = 4096,
                    .mlp = 4 * hidden,
                    .positions = 131072,
                    .head_size = head_size,
                    .window = 1024};
  model.own<RopeKeys>().factor = 8;
  model.own<GemmaKeys>().query_scalar = query_scalar;
  return model;
}

void map_gemma3_config(ConfigMapper& keys, ModelConfig& model) {
  // Files from before `layer_types` have only this key.
  int64_t pattern = model.own<GemmaKeys>().global_every;
  keys.size("sliding_window_pattern", pattern, gemma3_defaults.global_every, max_layers + 1);
  GemmaDefaults defaults = gemma3_defaults;
  defaults.global_every = static_cast<int>(pattern);
  map_gemma_like_config(keys, model,
                        {.vocab = 262208, .positions = 131072, .rope = {.local_theta = usual_local_theta}},
                        defaults);
  keys.require("attn_logit_softcapping", nullptr);  // transformers does not apply it to this model.
}

TensorNames gemma3_tensor_names(const ModelConfig& config) {
  TensorNames names = gemma_like_tensor_names(config);
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"attention.q_norm", "self_attn.q_norm"}, {"attention.k_norm", "self_attn.k_norm"}});
  // A multimodal folder has them as they were published, or as newer releases of transformers hold them.
  for (const auto& [ours, module] : names.modules) {
    const std::string name = module + ".weight";
    names.alternatives[name] = {"language_model." + name};
    if (name.starts_with(names.base_model_prefix)) {
      names.alternatives[name].push_back("model.language_model." +
                                         name.substr(names.base_model_prefix.size()));
    }
  }
  return names;
}

}  // namespace

Family gemma3_family() {
  return {
      .name = "gemma3_text",
      .aliases = {"gemma3"},
      .task = Task::next_token,
      .keys = gemma3_keys(),
      .build = build_gemma3,
      .presets = {{"gemma-3-270m", small_gemma3_preset(18, 640, 2048)},
                  {"gemma-3-1b", small_gemma3_preset(26, 1152, 6912)},
                  {"gemma-3-4b", large_gemma3_preset(34, 2560, 8, 256, 256)},
                  {"gemma-3-12b", large_gemma3_preset(48, 3840, 16, 256, 256)},
                  {"gemma-3-27b", large_gemma3_preset(62, 5376, 32, 128, 168)}},
      .hugging_face = HuggingFaceAdapter{.classes = {"Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"},
                                         .map_config = map_gemma3_config,
                                         .tensor_names = gemma3_tensor_names,
                                         .multimodal_type = "gemma3"}};
}

}  // namespace braid::models
