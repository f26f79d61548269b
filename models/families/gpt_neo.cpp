// GPT-Neo: like GPT-2, but its attention scores are not scaled, q, k and v have no bias, and every second
// layer has a sliding window.
#include "models/common/decoder.h"

namespace braid::models {
namespace {

void build_gpt_neo(Model& model, const ModelConfig& config) {
  TransformerConfig global = standard_layer(config);
  global.attention.scales = false;
  global.attention.input.bias = false;
  TransformerConfig local = global;
  local.attention.window = config.window;
  build_decoder(model, config, {.layers = {{"layer", global}, {"local layer", local}}});
}

ModelConfig gpt_neo_preset(int64_t layers, int64_t hidden, int64_t heads) {
  return {.layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = 50257,
          .sequence = 1024,
          .positions = 2048};
}

// The layers' kinds come as runs of a pattern: [[["global", "local"], 12]].
void map_attention_types(ConfigMapper& keys, int64_t layers) {
  using Json = ConfigMapper::Json;
  if (!keys.is_reading()) {
    keys.write("attention_types", Json::array({Json::array({Json::array({"global", "local"}), layers / 2}),
                                               Json::array({Json::array({"global"}), layers % 2})}));
    keys.derived_from("attention_layers", {"attention_types"});
    return;
  }
  int64_t layer = 0;
  bool alternates = true;
  for (const JsonValue& run : keys.given("attention_types").items()) {
    const std::vector<JsonValue> pattern = run.at(0).items();
    for (int64_t repeat = run.at(1).integer(0, max_layers); repeat > 0; --repeat) {
      for (const JsonValue& kind : pattern) {
        alternates &= kind.raw() == (layer++ % 2 == 0 ? "global" : "local");
      }
    }
  }
  if (!alternates || (layer != 0 && layer != layers)) {
    throw keys.unsupported("attention_types", "a kind for each layer, global and local in turn");
  }
}

void map_gpt_neo_config(ConfigMapper& keys, ModelConfig& model) {
  keys.aliases({{"num_attention_heads", "num_heads"}, {"num_hidden_layers", "num_layers"}});
  keys.size("vocab_size", model.vocab, 50257);
  keys.size("max_position_embeddings", model.positions, 2048);
  keys.size("hidden_size", model.hidden, 2048);
  keys.size("num_layers", model.layers, 24, max_layers);
  keys.size("num_heads", model.heads, 16);
  keys.optional_size("intermediate_size", model.mlp);
  keys.size("window_size", model.window, 256);
  keys.ungated_activation("activation_function", model.activation, "gelu_new");
  keys.rate("resid_dropout", model.dropout, 0);
  keys.rate("embed_dropout", model.embedding_dropout, 0);
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.number("layer_norm_epsilon", model.norm_eps, 1e-5);
  keys.tied_embeddings(model.tie_embeddings, true);
  map_attention_types(keys, model.layers);
}

TensorNames gpt_neo_tensor_names(const ModelConfig& config) {
  TensorNames names{.modules = {{"embedding.tokens", "transformer.wte"},
                                {"embedding.positions", "transformer.wpe"},
                                {"head.norm", "transformer.ln_f"},
                                {"head.output", "lm_head"}},
                    .base_model_prefix = "transformer."};
  names.add_layers(config.layers, "layer", "transformer.h",
                   {{"attention_norm", "ln_1"},
                    {"attention.q", "attn.attention.q_proj"},
                    {"attention.k", "attn.attention.k_proj"},
                    {"attention.v", "attn.attention.v_proj"},
                    {"attention.out", "attn.attention.out_proj"},
                    {"mlp_norm", "ln_2"},
                    {"mlp.up", "mlp.c_fc"},
                    {"mlp.down", "mlp.c_proj"}});
  return names;
}

}  // namespace

Family gpt_neo_family() {
  return {.name = "gpt_neo",
          .aliases = {"gpt-neo"},
          .task = Task::next_token,
          .keys = transformer_keys({common_key("window", 256)}),
          .build = build_gpt_neo,
          .has_position_table = true,
          .presets = {{"gpt-neo-125m", gpt_neo_preset(12, 768, 12)},
                      {"gpt-neo-2.7b", gpt_neo_preset(32, 2560, 20)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"GPTNeoForCausalLM", "GPTNeoModel"},
                                             .map_config = map_gpt_neo_config,
                                             .tensor_names = gpt_neo_tensor_names}};
}

}  // namespace braid::models
