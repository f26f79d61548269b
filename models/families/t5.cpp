// T5: an encoder and a decoder, with RMSNorm, no biases, scores that are not scaled, and one table of
// position biases for each stack. The encoder's output is the value "memory", which stays live across
// pipeline cuts.
#include <cmath>

#include "models/common/text.h"

namespace braid::models {
namespace {

using at::Tensor;

struct T5Keys {
  int64_t decoder_layers = 0;
  int64_t position_buckets = 0;
  int64_t max_distance = 0;
  std::optional<bool> scale_output;
};

std::vector<ModelKey> t5_keys() {
  return transformer_keys({
      common_key("activation", "relu"),
      common_key("norm_eps", 1e-6),
      common_key("head_size"),
      // This is enough for span corruption's targets.
      common_key("target_sequence", [](const ModelConfig& model) { return ceil_div(model.sequence, 4) + 2; }),
      {.name = "decoder_layers",
       .field = &T5Keys::decoder_layers,
       .type = ModelKey::Integer{.max = max_layers},
       .default_value = [](const ModelConfig& model) { return model.layers; },
       .on_resume = OnResume::fixed_by_shapes,
       .profile = ProfileEffect::none,
       .help = "The number of layers in the decoder"},
      {.name = "position_buckets",
       .field = &T5Keys::position_buckets,
       .type = ModelKey::Integer{.min = 4},
       .default_value = 32,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of buckets of relative position biases"},
      {.name = "max_distance",
       .field = &T5Keys::max_distance,
       .type = ModelKey::Integer(),
       .default_value = 128,
       .help = "The distance from which all positions share the last bucket"},
      {.name = "scale_output",
       .field = &T5Keys::scale_output,
       .type = ModelKey::Flag(),
       .default_value = [](const ModelConfig& model) { return model.tie_embeddings == true; },
       .help = "Whether the decoder's output is divided by the square root of its width"},
  });
}

float inverse_root(int64_t size) { return 1 / std::sqrt(static_cast<float>(size)); }

// The end of a stack.
class FinalNorm {
 public:
  FinalNorm(const Scope& scope, const ModelConfig& config)
      : norm_(scope / "norm", config.hidden, {.centered = false, .epsilon = config.norm_eps}),
        dropout_(scope / "norm_dropout", config.dropout) {}

  Tensor operator()(const Tensor& x, const Context& context) const {
    return dropout_(norm_(x, context), context);
  }

 private:
  Norm norm_;
  Dropout dropout_;
};

// The start of a stack. The decoder's also ends the encoder.
class T5Embedding final : public Block {
 public:
  T5Embedding(const Scope& scope, const ModelConfig& config, const TokenTable& table, bool is_decoder)
      : tokens_(table.embedding(scope)), dropout_(scope / "dropout", config.embedding_dropout) {
    if (is_decoder) {
      encoder_end_.emplace(scope, config);
    }
  }

  std::vector<std::string> inputs() const override {
    return std::vector<std::string>(encoder_end_ ? 1 : 0, "hidden");
  }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor& tokens = context.field(encoder_end_ ? "target_tokens" : "tokens");
    Values outputs{{"hidden", dropout_(tokens_(tokens, context), context)}};
    if (encoder_end_) {
      outputs[memory_value] = (*encoder_end_)(inputs.at("hidden"), context.in_stream(Stream::input));
    }
    return outputs;
  }

 private:
  TokenEmbedding tokens_;
  Dropout dropout_;
  std::optional<FinalNorm> encoder_end_;
};

class T5Head final : public Block {
 public:
  T5Head(const Scope& scope, const ModelConfig& config, const TokenTable& table)
      : vocab_(config.vocab),
        is_scaled_(config.own<T5Keys>().scale_output == true),
        end_(scope, config),
        output_(table.output(scope)) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    Tensor x = end_(inputs.at("hidden"), context);
    if (is_scaled_) {
      x = scale(x, 1 / std::sqrt(static_cast<double>(x.size(2))), context);
    }
    return predict_tokens(output_, x, context.field("targets"), vocab_, context);
  }

 private:
  int64_t vocab_;
  bool is_scaled_;
  FinalNorm end_;
  ColumnLinear output_;
};

// The small initial queries stand in for the scaling of scores.
TransformerConfig t5_layer(const ModelConfig& config) {
  TransformerConfig layer = standard_layer(config);
  layer.norm.centered = false;
  layer.mlp_dropout = config.dropout;
  layer.up = layer.attention.input = {.bias = false, .deviation = inverse_root(config.hidden)};
  layer.down = {.bias = false, .deviation = inverse_root(config.mlp)};
  layer.attention.output = {.bias = false, .deviation = inverse_root(config.heads * config.head_size)};
  layer.attention.query_gain = inverse_root(config.head_size);
  layer.attention.scales = false;
  layer.attention.length_field = "length";
  return layer;
}

void add_t5_stack(Model& model, const ModelConfig& config, bool is_decoder) {
  const T5Keys t5 = config.own<T5Keys>();
  const std::string name = is_decoder ? "decoder" : "encoder";
  TransformerConfig layer = t5_layer(config);
  layer.attention.causal = layer.reads_memory = is_decoder;
  layer.attention.bias.emplace(model.shared_scope(name + ".positions"), config.heads, t5.position_buckets,
                               t5.max_distance, inverse_root(config.hidden));
  for (int64_t index = 0; index < (is_decoder ? t5.decoder_layers : config.layers); ++index) {
    model.add<TransformerLayer>(fmt::format("{}.{}", name, index), name + " layer", layer);
  }
}

void build_t5(Model& model, const ModelConfig& config) {
  const T5Keys t5 = config.own<T5Keys>();
  if (t5.max_distance <= t5.position_buckets / 2) {
    throw bad_input("model.max_distance is {}, but it must exceed half of model.position_buckets",
                    t5.max_distance);
  }
  model.add_field("tokens", sequence_field(config.sequence));
  model.add_field("length", {});
  model.add_field("target_tokens", sequence_field(config.target_sequence, Stream::decoder));
  model.add_field("targets", sequence_field(config.target_sequence, Stream::decoder));
  const float deviation = t5.scale_output == false && config.tie_embeddings == true ? 0.02F : 1;
  const TokenTable table(model, config, {.is_shared = true, .deviation = deviation});
  model.add<T5Embedding>("embedding", "embedding", config, table, /*is_decoder=*/false);
  add_t5_stack(model, config, /*is_decoder=*/false);
  model.start_decoder();
  model.add<T5Embedding>("bridge", "bridge", config, table, /*is_decoder=*/true);
  add_t5_stack(model, config, /*is_decoder=*/true);
  model.add<T5Head>("head", "head", config, table);
}

ModelConfig t5_preset(int64_t layers, int64_t hidden, int64_t heads, int64_t head_size, int64_t mlp) {
  return {.layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = 32128,
          .sequence = 512,
          .mlp = mlp,
          .head_size = head_size};
}

// transformers 4 ties the output layer exactly where it scales the output. Release 5 has a key for each, but
// reads the first as before. So an untied model is exported with its scale folded into the output layer.
void map_t5_output(ConfigMapper& keys, ModelConfig& model) {
  std::optional<bool> is_scaled = model.own<T5Keys>().scale_output == true && model.tie_embeddings == true;
  std::optional<bool> is_tied = is_scaled;
  keys.tied_embeddings(is_tied, true);
  keys.flag("scale_decoder_outputs", is_scaled, is_tied == true);
  keys.always_write("tie_word_embeddings");
  keys.always_write("scale_decoder_outputs");
  model.tie_embeddings = model.own<T5Keys>().scale_output = is_scaled;
}

void map_t5_config(ConfigMapper& keys, ModelConfig& model) {
  T5Keys& t5 = model.own<T5Keys>();
  if (keys.has("num_hidden_layers") && !keys.given("num_decoder_layers")) {
    // transformers takes the decoder's default from this key before the alias overrides it.
    keys.optional_size("num_layers", t5.decoder_layers, 6, max_layers);
  } else {
    keys.optional_size("num_decoder_layers", t5.decoder_layers, nullptr, max_layers);
  }
  keys.derived_from("num_decoder_layers", {"num_layers"});
  keys.aliases({{"hidden_size", "d_model"},
                {"num_attention_heads", "num_heads"},
                {"num_hidden_layers", "num_layers"},
                {"head_dim", "d_kv"}});
  keys.size("vocab_size", model.vocab, 32128);
  keys.size("n_positions", model.positions, 512);
  keys.size("d_model", model.hidden, 512);
  keys.size("num_layers", model.layers, 6, max_layers);
  keys.size("num_heads", model.heads, 8);
  keys.size("d_kv", model.head_size, 64);
  keys.size("d_ff", model.mlp, 2048);
  keys.size("relative_attention_num_buckets", t5.position_buckets, 32);
  if (t5.position_buckets < 4) {
    throw keys.unsupported("relative_attention_num_buckets", "4 or more");
  }
  keys.size("relative_attention_max_distance", t5.max_distance, 128);
  const std::string form = keys.activation("feed_forward_proj", model.activation,
                                           {{"relu", "relu"},
                                            {"gelu", "gelu"},
                                            {"gelu_new", "gelu_new"},
                                            {"gated-gelu", "geglu"},
                                            {"gated-silu", "swiglu"}});
  keys.require("dense_act_fn", form == "gated-gelu" ? "gelu_new" : form.substr(form.find('-') + 1));
  keys.require("is_gated_act", form.starts_with("gated"));
  keys.derived_from("dense_act_fn", {"feed_forward_proj"});
  keys.derived_from("is_gated_act", {"feed_forward_proj"});
  keys.rate("dropout_rate", model.dropout, 0.1);
  keys.number("layer_norm_epsilon", model.norm_eps, 1e-6);
  map_t5_output(keys, model);
  keys.require("is_encoder_decoder", true);
  keys.require("decoder_start_token_id", 0);
  keys.write("decoder_start_token_id", 0);
  keys.write("pad_token_id", 0);
}

TensorNames t5_tensor_names(const ModelConfig& config) {
  const T5Keys t5 = config.own<T5Keys>();
  TensorNames names{
      .modules = {{"embedding.tokens", "shared"},
                  {"bridge.norm", "encoder.final_layer_norm"},
                  {"head.norm", "decoder.final_layer_norm"},
                  {"head.output", "lm_head"}},
      .alternatives = {{"shared.weight", {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"}}}};
  const bool has_gate = is_gated(activation_named(config.activation));
  for (const std::string stack : {"encoder", "decoder"}) {
    const std::string mlp = stack == "encoder" ? "layer.1." : "layer.2.";
    ModuleNames parts{{"attention_norm", "layer.0.layer_norm"},
                      {"cross_norm", "layer.1.layer_norm"},
                      {"mlp_norm", mlp + "layer_norm"},
                      {"mlp.gate", mlp + "DenseReluDense.wi_0"},
                      {"mlp.up", mlp + (has_gate ? "DenseReluDense.wi_1" : "DenseReluDense.wi")},
                      {"mlp.down", mlp + "DenseReluDense.wo"}};
    for (const auto& [ours, theirs] : ModuleNames{{"q", "q"}, {"k", "k"}, {"v", "v"}, {"out", "o"}}) {
      parts["attention." + ours] = "layer.0.SelfAttention." + theirs;
      parts["cross." + ours] = "layer.1.EncDecAttention." + theirs;
    }
    names.add_layers(stack == "encoder" ? config.layers : t5.decoder_layers, stack, stack + ".block", parts);
    names.modules[stack + ".positions"] = stack + ".block.0.layer.0.SelfAttention.relative_attention_bias";
  }
  // See `map_t5_output`.
  if (config.tie_embeddings == true && t5.scale_output == false) {
    names.copies["shared.weight"] = "lm_head.weight";
  }
  if (config.tie_embeddings == false && t5.scale_output == true) {
    names.export_divisors["lm_head.weight"] = std::sqrt(static_cast<double>(config.hidden));
  }
  return names;
}

}  // namespace

Family t5_family() {
  return {.name = "t5",
          .task = Task::source_to_target,
          .keys = t5_keys(),
          .build = build_t5,
          .presets = {{"t5-small", t5_preset(6, 512, 8, 64, 2048)},
                      {"t5-3b", t5_preset(24, 1024, 32, 128, 16384)}},
          .hugging_face = HuggingFaceAdapter{.classes = {"T5ForConditionalGeneration", "T5WithLMHeadModel"},
                                             .map_config = map_t5_config,
                                             .tensor_names = t5_tensor_names}};
}

}  // namespace braid::models
