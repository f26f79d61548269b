#include "models/common/llama_like.h"

namespace braid::models {
namespace {

// The keys that lie in `rope_scaling` or `rope_parameters`.
void map_rope_scaling(ConfigMapper& keys, ConfigMapper& scaling, bool is_llama3, ModelConfig& model) {
  RopeKeys& rope = model.own<RopeKeys>();
  scaling.number("factor", rope.factor);
  if (is_llama3) {
    const char* original = "original_max_position_embeddings";
    (keys.given(original) ? keys : scaling).size(original, rope.original_positions, model.positions);
    scaling.number("low_freq_factor", rope.low_turns);
    scaling.number("high_freq_factor", rope.high_turns);
  }
}

// Newer files have everything under `rope_parameters`. Older ones have `rope_theta` and `rope_scaling`.
void read_rope(ConfigMapper& keys, ModelConfig& model) {
  RopeKeys& rope = model.own<RopeKeys>();
  keys.number("rope_theta", rope.theta, 10000);
  ConfigMapper scaling =
      keys.nested(keys.given("rope_scaling").raw().empty() ? "rope_parameters" : "rope_scaling");
  const std::string type_key = !scaling.given("rope_type") && scaling.given("type") ? "type" : "rope_type";
  const ConfigMapper::Json type = scaling.value_or(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    throw scaling.unsupported(type_key, R"("default", "linear" and "llama3")");
  }
  scaling.number("rope_theta", rope.theta, rope.theta);
  keys.require("partial_rotary_factor", 1);
  scaling.require("partial_rotary_factor", 1);
  keys.require("rope_interleaved", false);
  if (type != "default") {
    map_rope_scaling(keys, scaling, type == "llama3", model);
  }
}

// Every release of transformers reads the older form.
void write_rope(ConfigMapper& keys, ModelConfig& model) {
  const RopeKeys rope = model.own<RopeKeys>();
  keys.write("rope_theta", rope.theta);
  const bool is_llama3 = rope.original_positions > 0;
  if (is_llama3 || rope.factor != 1) {
    ConfigMapper scaling;
    scaling.write("rope_type", is_llama3 ? "llama3" : "linear");
    map_rope_scaling(keys, scaling, is_llama3, model);
    keys.write("rope_scaling", scaling.written());
  }
  for (const char* key :
       {"rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"}) {
    keys.derived_from(key, {"rope_theta", "rope_scaling"});
  }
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
      {.name = "rope_theta",
       .field = &RopeKeys::theta,
       .type = ModelKey::Real(),
       .default_value = 10000.0,
       .profile = ProfileEffect::none,
       .help = "The base of the rotary frequencies"},
      {.name = "rope_factor",
       .field = &RopeKeys::factor,
       .type = ModelKey::Real(),
       .default_value = 1.0,
       .profile = ProfileEffect::none,
       .help = "The RoPE scaling factor, which divides the frequencies"},
      {.name = "rope_original_positions",
       .field = &RopeKeys::original_positions,
       .type = ModelKey::Integer(),
       .profile = ProfileEffect::none,
       .help = "The original context length, which selects Llama 3.1's RoPE scaling"},
      {.name = "rope_low_turns",
       .field = &RopeKeys::low_turns,
       .type = ModelKey::Real(),
       .default_value = 1.0,
       .profile = ProfileEffect::none,
       .help = "Llama 3.1's low_freq_factor"},
      {.name = "rope_high_turns",
       .field = &RopeKeys::high_turns,
       .type = ModelKey::Real(),
       .default_value = 4.0,
       .profile = ProfileEffect::none,
       .help = "Llama 3.1's high_freq_factor"},
  };
  keys.insert(keys.end(), more.begin(), more.end());
  return transformer_keys(keys);
}

TransformerConfig llama_like_layer(const ModelConfig& config) {
  const RopeKeys rope = config.own<RopeKeys>();
  if (rope.high_turns <= rope.low_turns) {
    throw bad_input("model.rope_high_turns is {}, but it must exceed model.rope_low_turns", rope.high_turns);
  }
  TransformerConfig layer = standard_layer(config);
  layer.norm.centered = false;
  layer.up.bias = layer.down.bias = layer.attention.input.bias = layer.attention.output.bias = false;
  layer.attention.rotary = Rotary{.base = rope.theta,
                                  .factor = rope.factor,
                                  .original_positions = rope.original_positions,
                                  .low_turns = rope.low_turns,
                                  .high_turns = rope.high_turns};
  return layer;
}

void build_llama_like(Model& model, const ModelConfig& config, const TransformerConfig& layer) {
  build_decoder(model, config, {.layers = {{"layer", layer}}, .learns_positions = false});
}

void map_llama_like_config(ConfigMapper& keys, ModelConfig& model, const LlamaLikeDefaults& defaults) {
  using Json = ConfigMapper::Json;
  keys.size("vocab_size", model.vocab, defaults.vocab);
  keys.size("max_position_embeddings", model.positions, defaults.positions);
  keys.size("hidden_size", model.hidden, 4096);
  keys.size("num_hidden_layers", model.layers, 32, max_layers);
  keys.size("num_attention_heads", model.heads, 32);
  keys.optional_size("num_key_value_heads", model.kv_heads,
                     defaults.kv_heads ? Json(*defaults.kv_heads) : Json());
  keys.optional_size("head_dim", model.head_size);
  keys.size("intermediate_size", model.mlp, defaults.mlp);
  keys.token("pad_token_id", model.pad_token);
  keys.activation("hidden_act", model.activation,
                  {{"silu", "swiglu"}, {"swish", "swiglu"}, {"gelu_pytorch_tanh", "geglu"}});
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.number("rms_norm_eps", model.norm_eps, 1e-6);
  keys.tied_embeddings(model.tie_embeddings, false);
  keys.require("mlp_bias", false);
  if (keys.is_reading()) {
    read_rope(keys, model);
  } else {
    write_rope(keys, model);
  }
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
