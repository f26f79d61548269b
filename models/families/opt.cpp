// OPT: GPT-2 with ReLU, and positions that start at row 2. The 350M size is post-norm, and has narrow
// embeddings.
#include "models/common/decoder.h"

namespace braid::models {
namespace {

struct OptKeys {
  bool post_norm = false;
  int64_t embedding_size = 0;
};

std::vector<ModelKey> opt_keys() {
  return transformer_keys({
      common_key("activation", "relu"),
      common_key("embedding_dropout", 0.0),
      common_key("pad_token"),
      {.name = "post_norm",
       .field = &OptKeys::post_norm,
       .type = ModelKey::Flag(),
       .default_value = false,
       .help = "Whether each norm follows its residual sum, instead of preceding its branch"},
      {.name = "embedding_size",
       .field = &OptKeys::embedding_size,
       .type = ModelKey::Integer{.max = max_hidden},
       .default_value = [](const ModelConfig& model) { return model.hidden; },
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The width of the token embeddings"},
  });
}

void build_opt(Model& model, const ModelConfig& config) {
  const OptKeys opt = config.own<OptKeys>();
  TransformerConfig layer = standard_layer(config);
  layer.post_norm = opt.post_norm;
  build_decoder(model, config,
                {.layers = {{"layer", layer}}, .unused_positions = 2, .embedding_size = opt.embedding_size});
}

ModelConfig opt_preset(int64_t layers, int64_t hidden, int64_t heads) {
  return {.layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = 50272,
          .sequence = 1024,
          .positions = 2048};
}

void map_opt_config(ConfigMapper& keys, ModelConfig& model) {
  if (model.norm_eps > 0 && model.norm_eps != 1e-5) {
    throw bad_input("transformers' OPT needs model.norm_eps = 1e-5");
  }
  OptKeys& opt = model.own<OptKeys>();
  keys.size("vocab_size", model.vocab, 50272);
  keys.size("max_position_embeddings", model.positions, 2048);
  keys.size("hidden_size", model.hidden, 768);
  keys.size("num_hidden_layers", model.layers, 12, max_layers);
  keys.size("num_attention_heads", model.heads, 12);
  keys.size("ffn_dim", model.mlp, 3072);
  keys.optional_size("word_embed_proj_dim", opt.embedding_size);
  keys.token("pad_token_id", model.pad_token, 1);
  keys.ungated_activation("activation_function", model.activation, "relu");
  keys.rate("dropout", model.dropout, 0.1);
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.tied_embeddings(model.tie_embeddings, true);
  std::optional<bool> pre_norm = !opt.post_norm;
  keys.flag("do_layer_norm_before", pre_norm, true);
  opt.post_norm = pre_norm == false;
  keys.require("_remove_final_layer_norm", false);
  keys.require("enable_bias", true);
  keys.require("layer_norm_elementwise_affine", true);
  keys.require("layerdrop", 0);
}

TensorNames opt_tensor_names(const ModelConfig& config) {
  TensorNames names{.modules = {{"embedding.tokens", "model.decoder.embed_tokens"},
                                {"embedding.positions", "model.decoder.embed_positions"},
                                {"embedding.projection", "model.decoder.project_in"},
                                {"head.projection", "model.decoder.project_out"},
                                {"head.norm", "model.decoder.final_layer_norm"},
                                {"head.output", "lm_head"}},
                    .base_model_prefix = "model."};
  names.add_layers(config.layers, "layer", "model.decoder.layers",
                   {{"attention_norm", "self_attn_layer_norm"},
                    {"attention.q", "self_attn.q_proj"},
                    {"attention.k", "self_attn.k_proj"},
                    {"attention.v", "self_attn.v_proj"},
                    {"attention.out", "self_attn.out_proj"},
                    {"mlp_norm", "final_layer_norm"},
                    {"mlp.up", "fc1"},
                    {"mlp.down", "fc2"}});
  return names;
}

}  // namespace

Family opt_family() {
  return {.name = "opt",
          .task = Task::next_token,
          .keys = opt_keys(),
          .build = build_opt,
          .has_position_table = true,
          .presets = {{"opt-125m", opt_preset(12, 768, 12)}, {"opt-2.7b", opt_preset(32, 2560, 32)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"OPTForCausalLM", "OPTModel"},
                                             .map_config = map_opt_config,
                                             .tensor_names = opt_tensor_names}};
}

}  // namespace braid::models
