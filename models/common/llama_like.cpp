#include "models/common/llama_like.h"

#include <algorithm>

namespace braid::models {
namespace {

ConfigMapper::Json null_unless_given(std::optional<int64_t> value) {
  return value ? ConfigMapper::Json(*value) : ConfigMapper::Json();
}

}  // namespace

std::vector<ModelKey> llama_like_keys(const std::vector<ModelKey>& more) {
  std::vector<ModelKey> keys = {
      // Three matrices of 8/3 the width hold as many weights as GPT-2's two of four times the width.
      common_key("mlp", [](const ModelConfig& model) { return round_up(model.hidden * 8 / 3, 64); }),
      common_key("tie_embeddings", false),
      common_key("activation", "swiglu"),
      common_key("kv_heads"),
      common_key("head_size"),
      common_key("pad_token"),
  };
  std::ranges::copy(rope_keys(), std::back_inserter(keys));
  keys.insert(keys.end(), more.begin(), more.end());
  return transformer_keys(keys);
}

TransformerConfig llama_like_layer(const ModelConfig& config) {
  TransformerConfig layer = standard_layer(config);
  layer.norm.centered = false;
  layer.up.bias = layer.down.bias = layer.attention.input.bias = layer.attention.output.bias = false;
  layer.attention.rotary = rotary_of(config);
  return layer;
}

void build_llama_like(Model& model, const ModelConfig& config, const TransformerConfig& layer) {
  build_decoder(model, config, {.layers = {{"layer", layer}}, .learns_positions = false});
}

void map_llama_like_config(ConfigMapper& keys, ModelConfig& model, const LlamaLikeDefaults& defaults) {
  keys.size("vocab_size", model.vocab, defaults.vocab);
  keys.size("max_position_embeddings", model.positions, defaults.positions);
  keys.size("hidden_size", model.hidden, defaults.hidden);
  keys.size("num_hidden_layers", model.layers, defaults.layers, max_layers);
  keys.size("num_attention_heads", model.heads, defaults.heads);
  keys.optional_size("num_key_value_heads", model.kv_heads, null_unless_given(defaults.kv_heads));
  keys.optional_size("head_dim", model.head_size, null_unless_given(defaults.head_size));
  keys.size("intermediate_size", model.mlp, defaults.mlp);
  keys.token("pad_token_id", model.pad_token, null_unless_given(defaults.pad_token));
  std::vector<std::pair<std::string, std::string>> activations{
      {"silu", "swiglu"}, {"swish", "swiglu"}, {"gelu_pytorch_tanh", "geglu"}};
  std::ranges::stable_partition(activations,
                                [&](const auto& names) { return names.second == defaults.activation; });
  keys.activation(defaults.activation_key, model.activation, activations);
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.number("rms_norm_eps", model.norm_eps, defaults.norm_eps);
  keys.tied_embeddings(model.tie_embeddings, defaults.ties_embeddings);
  keys.require("mlp_bias", false);
  map_rope_config(keys, model, defaults.rope);
}

TensorNames llama_like_tensor_names(const ModelConfig& config) {
  TensorNames names{.modules = {{"embedding.tokens", "model.embed_tokens"},
                                {"head.norm", "model.norm"},
                                {"head.output", "lm_head"}},
                    .base_model_prefix = "model."};
  names.add_layers(config.layers, "layer", "model.layers",
                   {{"attention_norm", "input_layernorm"},
                    {"attention.q", "self_attn.q_proj"},
                    {"attention.k", "self_attn.k_proj"},
                    {"attention.v", "self_attn.v_proj"},
                    {"attention.out", "self_attn.o_proj"},
                    {"mlp_norm", "post_attention_layernorm"},
                    {"mlp.gate", "mlp.gate_proj"},
                    {"mlp.up", "mlp.up_proj"},
                    {"mlp.down", "mlp.down_proj"}});
  return names;
}

}  // namespace braid::models
