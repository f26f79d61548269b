// GPT-2: learned positions, LayerNorm, GELU, biases, and a head that is tied to the embedding.
#include <cmath>

#include "models/common/decoder.h"

namespace braid::models {
namespace {

void build_gpt2(Model& model, const ModelConfig& config) {
  TransformerConfig layer = standard_layer(config);
  // Each layer writes to the residual stream twice. Starting those weights smaller keeps its size steady.
  layer.down.deviation /= std::sqrt(2.0F * static_cast<float>(config.layers));
  layer.attention.output = layer.down;
  build_decoder(model, config, {.layers = {{"layer", layer}}});
}

// Two rows of the GPT-3 paper's table have heads that do not divide their widths. Here they have heads of 128
// features, as that table also says.
Presets gpt2_presets() {
  const auto shape = [](int64_t layers, int64_t hidden, int64_t heads, int64_t sequence) {
    return ModelConfig{.layers = layers,
                       .hidden = hidden,
                       .heads = heads,
                       .vocab = 50257,
                       .sequence = sequence,
                       .positions = sequence};
  };
  return {
      {"gpt2", shape(12, 768, 12, 1024)},         {"gpt2-124m", shape(12, 768, 12, 1024)},
      {"gpt2-medium", shape(24, 1024, 16, 1024)}, {"gpt2-large", shape(36, 1280, 20, 1024)},
      {"gpt2-xl", shape(48, 1600, 25, 1024)},     {"gpt3-125m", shape(12, 768, 12, 2048)},
      {"gpt3-350m", shape(24, 1024, 16, 2048)},   {"gpt3-760m", shape(24, 1536, 16, 2048)},
      {"gpt3-1.3b", shape(24, 2048, 16, 2048)},   {"gpt3-2.7b", shape(32, 2560, 32, 2048)},
      {"gpt3-6.7b", shape(32, 4096, 32, 2048)},   {"gpt3-13b", shape(40, 5120, 40, 2048)},
      {"gpt3-175b", shape(96, 12288, 96, 2048)},
  };
}

void map_gpt2_config(ConfigMapper& keys, ModelConfig& model) {
  if (model.kv_heads != model.heads) {
    throw bad_input("transformers' GPT-2 cannot have fewer model.kv_heads than heads");
  }
  keys.aliases({{"hidden_size", "n_embd"},
                {"max_position_embeddings", "n_positions"},
                {"num_attention_heads", "n_head"},
                {"num_hidden_layers", "n_layer"}});
  keys.size("vocab_size", model.vocab, 50257);
  keys.size("n_positions", model.positions, 1024);
  keys.size("n_embd", model.hidden, 768);
  keys.size("n_layer", model.layers, 12, max_layers);
  keys.size("n_head", model.heads, 12);
  keys.optional_size("n_inner", model.mlp);
  keys.ungated_activation("activation_function", model.activation, "gelu_new");
  keys.rate("resid_pdrop", model.dropout, 0.1);
  keys.rate("embd_pdrop", model.embedding_dropout, 0.1);
  keys.rate("attn_pdrop", model.attention_dropout, 0.1);
  keys.number("layer_norm_epsilon", model.norm_eps, 1e-5);
  keys.tied_embeddings(model.tie_embeddings, true);
  keys.require("scale_attn_weights", true);
  keys.require("scale_attn_by_inverse_layer_idx", false);
}

TensorNames gpt2_tensor_names(const ModelConfig& config) {
  TensorNames names{.modules = {{"embedding.tokens", "transformer.wte"},
                                {"embedding.positions", "transformer.wpe"},
                                {"head.norm", "transformer.ln_f"},
                                {"head.output", "lm_head"}},
                    .base_model_prefix = "transformer.",
                    .transposed_prefix = "transformer.h."};
  names.add_layers(config.layers, "layer", "transformer.h",
                   {{"attention_norm", "ln_1"},
                    {"attention.q", "attn.c_attn"},
                    {"attention.k", "attn.c_attn"},
                    {"attention.v", "attn.c_attn"},
                    {"attention.out", "attn.c_proj"},
                    {"mlp_norm", "ln_2"},
                    {"mlp.up", "mlp.c_fc"},
                    {"mlp.down", "mlp.c_proj"}});
  return names;
}

}  // namespace

Family gpt2_family() {
  return {.name = "gpt2",
          .task = Task::next_token,
          .keys = transformer_keys({common_key("kv_heads")}),
          .build = build_gpt2,
          .has_position_table = true,
          .presets = gpt2_presets(),
          .hugging_face = HuggingFaceAdapter{.classes = {"GPT2LMHeadModel", "GPT2Model"},
                                             .map_config = map_gpt2_config,
                                             .tensor_names = gpt2_tensor_names}};
}

}  // namespace braid::models
