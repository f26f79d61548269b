// Qwen3-MoE: Qwen3 with many narrow experts in place of the MLP, in all layers or only in some.
#include <algorithm>

#include "models/common/expert_layers.h"
#include "support/text.h"

namespace braid::models {
namespace {

struct Qwen3MoeKeys {
  int64_t expert_mlp = 0;
  std::optional<bool> normalize_routing;
  int64_t experts_every = 0;
  std::vector<int64_t> dense_layers;
};

std::vector<ModelKey> qwen3_moe_keys() {
  return llama_like_keys(expert_keys({
      common_key("norm_eps", 1e-6),
      {.name = "expert_mlp",
       .field = &Qwen3MoeKeys::expert_mlp,
       .type = ModelKey::Integer(),
       .default_value =
           [](const ModelConfig& model) {
             return ceil_div(model.mlp, model.own<ExpertKeys>().active_experts);
           },
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The width of one expert"},
      {.name = "normalize_routing",
       .field = &Qwen3MoeKeys::normalize_routing,
       .type = ModelKey::Flag(),
       .default_value = true,
       .help = "Whether the chosen experts' probabilities are scaled to add up to 1"},
      {.name = "experts_every",
       .field = &Qwen3MoeKeys::experts_every,
       .type = ModelKey::Integer(),
       .default_value = 1,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "Only every Nth layer has experts"},
      {.name = "dense_layers",
       .field = &Qwen3MoeKeys::dense_layers,
       .type = ModelKey::IntegerList{.min = 0},
       .on_resume = OnResume::fixed_by_shapes,
       .help = "Further layers that have a plain MLP, counted from 0"},
  }));
}

bool has_experts(const Qwen3MoeKeys& keys, int64_t layer) {
  return (layer + 1) % keys.experts_every == 0 && std::ranges::count(keys.dense_layers, layer) == 0;
}

// A config.json may name layers that a smaller `layers` cuts off, so only the job's own keys are checked.
void validate_qwen3_moe(const GivenModelKeys& given, ModelConfig& model) {
  validate_experts(given, model);
  const Qwen3MoeKeys keys = model.own<Qwen3MoeKeys>();
  const std::string layers = fmt::format("the model has {}", counted(model.layers, "layer"));
  if (given.has("experts_every") && keys.experts_every > model.layers) {
    throw given.reject("experts_every", layers + ", so none would have experts");
  }
  if (given.has("dense_layers") &&
      std::ranges::any_of(keys.dense_layers, [&](int64_t layer) { return layer >= model.layers; })) {
    throw given.reject("dense_layers", layers + ", which count from 0");
  }
}

void build_qwen3_moe(Model& model, const ModelConfig& config) {
  const Qwen3MoeKeys keys = config.own<Qwen3MoeKeys>();
  TransformerConfig dense = llama_like_layer(config);
  dense.attention.head_norm = dense.norm;
  ExpertsConfig experts = experts_of(config);
  experts.features = keys.expert_mlp;
  experts.normalizes = keys.normalize_routing == true;
  DecoderConfig decoder{.learns_positions = false};
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (has_experts(keys, layer)) {
      decoder.layers.emplace_back("layer", with_experts(dense, experts));
    } else {
      decoder.layers.emplace_back("dense layer", dense);
    }
  }
  build_decoder(model, config, decoder);
}

ModelConfig qwen3_moe_preset(int64_t layers, int64_t hidden, int64_t expert_mlp) {
  ModelConfig model{.layers = layers,
                    .hidden = hidden,
                    .heads = hidden / 64,
                    .kv_heads = 4,
                    .vocab = 151936,
                    .sequence = 4096,
                    .mlp = 8 * expert_mlp,
                    .positions = 40960,
                    .head_size = 128};
  model.own<RopeKeys>().theta = 1e6;
  model.own<ExpertKeys>() = {.experts = 128, .active_experts = 8};
  model.own<Qwen3MoeKeys>().expert_mlp = expert_mlp;
  return model;
}

void map_qwen3_moe_config(ConfigMapper& keys, ModelConfig& model) {
  // Published files have the first name, and transformers 5 writes the second.
  keys.aliases({{"num_local_experts", "num_experts"}});
  map_llama_like_config(
      keys, model,
      {.vocab = 151936, .positions = 32768, .mlp = 6144, .kv_heads = 4, .hidden = 2048, .layers = 24});
  map_expert_config(keys, model, "num_experts", {.experts = 128, .active_experts = 8});
  Qwen3MoeKeys& own = model.own<Qwen3MoeKeys>();
  keys.size("moe_intermediate_size", own.expert_mlp, 768);
  keys.flag("norm_topk_prob", own.normalize_routing, false);
  keys.size("decoder_sparse_step", own.experts_every, 1);
  keys.indices("mlp_only_layers", own.dense_layers);
  keys.require("attention_bias", false);
  keys.require("use_sliding_window", false);
}

TensorNames qwen3_moe_tensor_names(const ModelConfig& config) {
  TensorNames names = llama_like_tensor_names(config);
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"attention.q_norm", "self_attn.q_norm"}, {"attention.k_norm", "self_attn.k_norm"}});
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    add_expert_names(names, layer, "mlp", {"gate_proj", "up_proj", "down_proj"});
  }
  return names;
}

}  // namespace

Family qwen3_moe_family() {
  return {.name = "qwen3_moe",
          .task = Task::next_token,
          .keys = qwen3_moe_keys(),
          .validate = validate_qwen3_moe,
          .build = build_qwen3_moe,
          .presets = {{"qwen3-30b-a3b", qwen3_moe_preset(48, 2048, 768)},
                      {"qwen3-235b-a22b", qwen3_moe_preset(94, 4096, 1536)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"Qwen3MoeForCausalLM"},
                                             .map_config = map_qwen3_moe_config,
                                             .tensor_names = qwen3_moe_tensor_names}};
}

}  // namespace braid::models
