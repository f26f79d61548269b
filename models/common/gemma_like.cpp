#include "models/common/gemma_like.h"

#include <algorithm>
#include <cmath>

namespace braid::models {
namespace {

constexpr const char* global_layer_type = "full_attention";

ConfigMapper::Json layer_types(int64_t layers, int64_t global_every) {
  std::vector<std::string> types;
  for (int64_t number = 1; number <= layers; ++number) {
    types.emplace_back(number % global_every == 0 ? global_layer_type : "sliding_attention");
  }
  return types;
}

void map_layer_types(ConfigMapper& keys, ModelConfig& model, int64_t usual) {
  int64_t& global_every = model.own<GemmaKeys>().global_every;
  if (!keys.is_reading()) {
    keys.write("layer_types", layer_types(model.layers, global_every));
    return;
  }
  global_every = usual;
  const ConfigMapper::Json given = keys.value_or("layer_types", {});
  if (given.is_null() || given == layer_types(model.layers, usual)) {
    return;
  }
  global_every = std::distance(given.begin(), std::find(given.begin(), given.end(), global_layer_type)) + 1;
  if (given != layer_types(model.layers, global_every)) {
    throw keys.unsupported(
        "layer_types",
        "a type for each layer, with full_attention in every Nth and sliding_attention in the rest");
  }
}

}  // namespace

std::vector<ModelKey> gemma_like_keys(const GemmaDefaults& defaults, const std::vector<ModelKey>& more) {
  std::vector<ModelKey> keys = {
      common_key("tie_embeddings", true),
      common_key("activation", "geglu"),
      common_key("norm_eps", 1e-6),
      common_key("window", 4096),
      {.name = "global_every",
       .field = &GemmaKeys::global_every,
       .type = ModelKey::Integer{.max = max_layers + 1},
       .default_value = defaults.global_every,
       .profile = ProfileEffect::none,
       .help = "Every Nth layer attends to the whole sequence, and the rest within the window"},
      {.name = "query_scalar",
       .field = &GemmaKeys::query_scalar,
       .type = ModelKey::Integer(),
       .default_value = [](const ModelConfig& model) { return model.head_size; },
       .profile = ProfileEffect::none,
       .help = "The attention scores are divided by its square root"},
      {.name = "logit_cap",
       .field = &GemmaKeys::logit_cap,
       .type = soft_cap_values,
       .default_value = defaults.logit_cap,
       .profile = ProfileEffect::zero_or_not,
       .help = "The soft cap on the logits, or 0 for none"},
  };
  std::ranges::copy(rope_keys(defaults.rope_theta), std::back_inserter(keys));
  keys.insert(keys.end(), more.begin(), more.end());
  return llama_like_keys(keys);
}

TransformerConfig gemma_like_layer(const ModelConfig& config) {
  TransformerConfig layer = llama_like_layer(config);
  layer.norm.weight_offset = 1;
  layer.norms_outputs = true;
  layer.attention.scales = false;
  layer.attention.score_multiplier = 1 / std::sqrt(static_cast<double>(config.own<GemmaKeys>().query_scalar));
  return layer;
}

void build_gemma_like(Model& model, const ModelConfig& config, const TransformerConfig& global,
                      TransformerConfig local) {
  const GemmaKeys gemma = config.own<GemmaKeys>();
  local.attention.window = config.window;
  DecoderConfig decoder{.learns_positions = false,
                        .embedding_multiplier = std::sqrt(static_cast<double>(config.hidden)),
                        .logit_cap = gemma.logit_cap};
  decoder.layers.assign(gemma.global_every - 1, {"local layer", local});
  decoder.layers.emplace_back("layer", global);
  build_decoder(model, config, decoder);
}

void map_gemma_like_config(ConfigMapper& keys, ModelConfig& model, LlamaLikeDefaults sizes,
                           const GemmaDefaults& defaults) {
  sizes.mlp = 9216;
  sizes.kv_heads = 4;
  sizes.hidden = 2304;
  sizes.layers = 26;
  sizes.heads = 8;
  sizes.head_size = 256;
  sizes.pad_token = 0;
  sizes.ties_embeddings = true;
  sizes.activation_key = "hidden_activation";
  sizes.activation = "geglu";
  sizes.rope.theta = defaults.rope_theta;
  map_llama_like_config(keys, model, sizes);

  GemmaKeys& gemma = model.own<GemmaKeys>();
  keys.size("sliding_window", model.window, 4096);
  keys.size("query_pre_attn_scalar", gemma.query_scalar, 256);
  keys.optional_number(
      "final_logit_softcapping", gemma.logit_cap,
      defaults.logit_cap > 0 ? ConfigMapper::Json(defaults.logit_cap) : ConfigMapper::Json());
  map_layer_types(keys, model, defaults.global_every);
  keys.require("attention_bias", false);
  keys.require("use_bidirectional_attention", false);
}

TensorNames gemma_like_tensor_names(const ModelConfig& config) {
  TensorNames names = llama_like_tensor_names(config);
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"attention_output_norm", "post_attention_layernorm"},
                    {"mlp_norm", "pre_feedforward_layernorm"},
                    {"mlp_output_norm", "post_feedforward_layernorm"}});
  return names;
}

}  // namespace braid::models
