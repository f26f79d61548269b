#include "models/hugging_face/config.h"

#include <algorithm>

#include "checkpoints/format/untrusted_json.h"
#include "models/families.h"
#include "models/hugging_face/config_mapper.h"
#include "support/files.h"

namespace braid {
namespace {

using Json = ConfigKeys::Json;

constexpr int64_t most_layers = 1024;

void plain_activation(ConfigKeys& keys, const char* key, ModelConfig& model, const char* usual) {
  keys.activation(key, model.activation,
                  {{usual, usual},
                   {"gelu_new", "gelu_new"},
                   {"gelu", "gelu"},
                   {"relu", "relu"},
                   {"gelu_pytorch_tanh", "gelu_new"},
                   {"gelu_fast", "gelu_new"}});
}

void gpt2_keys(ConfigKeys& keys, ModelConfig& model) {
  if (model.kv_heads != model.heads) {
    throw bad_input("transformers' GPT-2 cannot have fewer model.kv_heads than heads");
  }
  keys.size("vocab_size", model.vocab, 50257);
  keys.size("n_positions", model.positions, 1024);
  keys.size("n_embd", model.hidden, 768);
  keys.size("n_layer", model.layers, 12, most_layers);
  keys.size("n_head", model.heads, 12);
  keys.count("n_inner", model.mlp, nullptr);
  plain_activation(keys, "activation_function", model, "gelu_new");
  keys.rate("resid_pdrop", model.dropout, 0.1);
  keys.rate("embd_pdrop", model.embedding_dropout, 0.1);
  keys.rate("attn_pdrop", model.attention_dropout, 0.1);
  keys.number("layer_norm_epsilon", model.norm_eps, 1e-5);
  keys.flag("tie_word_embeddings", model.tie_embeddings, true);
  keys.only("scale_attn_weights", true);
  keys.only("scale_attn_by_inverse_layer_idx", false);
}

// The layers' kinds come as runs of a pattern: [[["global", "local"], 12]].
void require_alternation(const ConfigKeys& keys, int64_t layers) {
  int64_t layer = 0;
  bool alternates = true;
  for (const Json& run : keys.get("attention_types", Json::array())) {
    for (int64_t repeat = count_from(run.at(1), most_layers); repeat > 0; --repeat) {
      for (const Json& kind : run.at(0)) {
        alternates &= kind == (layer++ % 2 == 0 ? "global" : "local");
      }
    }
  }
  if (alternates && (layer == 0 || layer == layers)) {
    return;
  }
  throw keys.refuse("attention_types", "a kind for each layer, global and local in turn");
}

void gpt_neo_keys(ConfigKeys& keys, ModelConfig& model) {
  keys.size("vocab_size", model.vocab, 50257);
  keys.size("max_position_embeddings", model.positions, 2048);
  keys.size("hidden_size", model.hidden, 2048);
  keys.size("num_layers", model.layers, 24, most_layers);
  keys.size("num_heads", model.heads, 16);
  keys.count("intermediate_size", model.mlp, nullptr);
  keys.size("window_size", model.window, 256);
  plain_activation(keys, "activation_function", model, "gelu_new");
  keys.rate("resid_dropout", model.dropout, 0);
  keys.rate("embed_dropout", model.embedding_dropout, 0);
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.number("layer_norm_epsilon", model.norm_eps, 1e-5);
  keys.flag("tie_word_embeddings", model.tie_embeddings, true);
  if (keys.is_reading()) {
    return require_alternation(keys, model.layers);
  }
  keys.put("attention_types", Json::array({Json::array({Json::array({"global", "local"}), model.layers / 2}),
                                           Json::array({Json::array({"global"}), model.layers % 2})}));
}

void opt_keys(ConfigKeys& keys, ModelConfig& model) {
  if (model.norm_eps > 0 && model.norm_eps != 1e-5) {
    throw bad_input("transformers' OPT needs model.norm_eps = 1e-5");
  }
  keys.size("vocab_size", model.vocab, 50272);
  keys.size("max_position_embeddings", model.positions, 2048);
  keys.size("hidden_size", model.hidden, 768);
  keys.size("num_hidden_layers", model.layers, 12, most_layers);
  keys.size("num_attention_heads", model.heads, 12);
  keys.size("ffn_dim", model.mlp, 3072);
  keys.count("word_embed_proj_dim", model.embedding_size, nullptr);
  keys.count("pad_token_id", model.pad_token, 1, -1);
  plain_activation(keys, "activation_function", model, "relu");
  keys.rate("dropout", model.dropout, 0.1);
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.flag("tie_word_embeddings", model.tie_embeddings, true);
  std::optional pre_norm = model.post_norm != true;
  keys.flag("do_layer_norm_before", pre_norm, true);
  model.post_norm = pre_norm == false;
  keys.only("_remove_final_layer_norm", false);
  keys.only("enable_bias", true);
  keys.only("layer_norm_elementwise_affine", true);
  keys.only("layerdrop", 0);
}

// Newer files have all of it under `rope_parameters`. Older ones, which every release reads, have
// `rope_theta` and `rope_scaling`.
void rope_keys(ConfigKeys& keys, ModelConfig& model) {
  keys.number("rope_theta", model.rope_theta, 10000);
  ConfigKeys rope = keys.is_reading()
                        ? keys.inside(keys.get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling")
                        : ConfigKeys();
  const char* ours = model.rope_original_positions > 0 ? "llama3"
                     : model.rope_factor != 1          ? "linear"
                                                       : "default";
  const std::string type_key =
      rope.get("rope_type").is_null() && !rope.get("type").is_null() ? "type" : "rope_type";
  const Json type = rope.get(type_key, ours);
  if (type != "default" && type != "linear" && type != "llama3") {
    throw rope.refuse(type_key, R"("default", "linear" and "llama3")");
  }
  if (keys.is_reading()) {
    rope.number("rope_theta", model.rope_theta, model.rope_theta);
  }
  keys.only("partial_rotary_factor", 1);
  rope.only("partial_rotary_factor", 1);
  keys.only("rope_interleaved", false);
  if (type == "default") {
    return;
  }
  rope.number("factor", model.rope_factor, nullptr);
  if (type == "llama3") {
    const char* original = "original_max_position_embeddings";
    (keys.get(original).is_null() ? rope : keys)
        .size(original, model.rope_original_positions, model.positions);
    rope.number("low_freq_factor", model.rope_low_turns, nullptr);
    rope.number("high_freq_factor", model.rope_high_turns, nullptr);
  }
  rope.put("rope_type", type);
  keys.put("rope_scaling", rope.json());
}

void llama_keys(ConfigKeys& keys, ModelConfig& model) {
  const bool is_qwen = model.family == "qwen2";
  const bool is_mistral = model.family == "mistral";
  keys.size("vocab_size", model.vocab, is_qwen ? 151936 : 32000);
  keys.size("max_position_embeddings", model.positions, is_qwen ? 32768 : is_mistral ? 131072 : 2048);
  keys.size("hidden_size", model.hidden, 4096);
  keys.size("num_hidden_layers", model.layers, 32, most_layers);
  keys.size("num_attention_heads", model.heads, 32);
  keys.count("num_key_value_heads", model.kv_heads, is_qwen ? Json(32) : is_mistral ? Json(8) : Json());
  keys.count("head_dim", model.head_size, nullptr);
  keys.size("intermediate_size", model.mlp, is_qwen ? 22016 : is_mistral ? 14336 : 11008);
  keys.count("pad_token_id", model.pad_token, nullptr, -1);
  keys.activation("hidden_act", model.activation,
                  {{"silu", "swiglu"}, {"swish", "swiglu"}, {"gelu_pytorch_tanh", "geglu"}});
  keys.rate("attention_dropout", model.attention_dropout, 0);
  keys.number("rms_norm_eps", model.norm_eps, 1e-6);
  keys.flag("tie_word_embeddings", model.tie_embeddings, false);
  if (is_mistral) {
    keys.count("sliding_window", model.window, 4096);
  }
  if (is_qwen) {
    keys.only("use_sliding_window", false);
  }
  if (!is_qwen) {
    keys.only("attention_bias", false);
  }
  keys.only("mlp_bias", false);
  keys.only("layer_types", is_qwen ? Json(model.layers, "full_attention") : Json());
  rope_keys(keys, model);
}

void bert_keys(ConfigKeys& keys, ModelConfig& model) {
  const bool is_roberta = model.family == "roberta";
  keys.size("vocab_size", model.vocab, is_roberta ? 50265 : 30522);
  keys.size("hidden_size", model.hidden, 768);
  keys.size("num_hidden_layers", model.layers, 12, most_layers);
  keys.size("num_attention_heads", model.heads, 12);
  keys.size("intermediate_size", model.mlp, 3072);
  keys.size("type_vocab_size", model.token_types, 2);
  keys.count("pad_token_id", model.pad_token, is_roberta ? 1 : 0, -1);
  if (is_roberta && model.pad_token < 0) {
    throw keys.refuse("pad_token_id", "an id there");
  }
  const int64_t unused = is_roberta ? model.pad_token + 1 : 0;
  int64_t rows = model.positions + unused;
  keys.size("max_position_embeddings", rows, 512);
  if (rows <= unused) {
    throw keys.refuse("max_position_embeddings", "more than pad_token_id + 1");
  }
  model.positions = rows - unused;
  plain_activation(keys, "hidden_act", model, "gelu");
  keys.rate("hidden_dropout_prob", model.dropout, 0.1);
  keys.rate("attention_probs_dropout_prob", model.attention_dropout, 0.1);
  keys.number("layer_norm_eps", model.norm_eps, 1e-12);
  keys.flag("tie_word_embeddings", model.tie_embeddings, true);
  keys.only("position_embedding_type", "absolute");
  keys.only("is_decoder", false);
}

void t5_keys(ConfigKeys& keys, ModelConfig& model) {
  keys.size("vocab_size", model.vocab, 32128);
  keys.size("n_positions", model.positions, 512);
  keys.size("d_model", model.hidden, 512);
  keys.size("num_layers", model.layers, 6, most_layers);
  keys.count("num_decoder_layers", model.decoder_layers, nullptr, 0, most_layers);
  keys.size("num_heads", model.heads, 8);
  keys.size("d_kv", model.head_size, 64);
  keys.size("d_ff", model.mlp, 2048);
  keys.size("relative_attention_num_buckets", model.position_buckets, 32);
  if (model.position_buckets < 4) {
    throw keys.refuse("relative_attention_num_buckets", "4 or more");
  }
  keys.size("relative_attention_max_distance", model.max_distance, 128);
  keys.activation("feed_forward_proj", model.activation,
                  {{"relu", "relu"},
                   {"gelu", "gelu"},
                   {"gelu_new", "gelu_new"},
                   {"gated-gelu", "geglu"},
                   {"gated-silu", "swiglu"}});
  const std::string form = keys.get("feed_forward_proj");
  keys.only("dense_act_fn", form == "gated-gelu" ? "gelu_new" : form.substr(form.find('-') + 1));
  keys.only("is_gated_act", form.starts_with("gated"));
  keys.rate("dropout_rate", model.dropout, 0.1);
  keys.number("layer_norm_epsilon", model.norm_eps, 1e-6);
  // transformers 4 ties the output just where it scales it. Release 5 says both, but reads the first as
  // before.
  std::optional<bool> is_tied = model.scale_output;
  keys.flag("tie_word_embeddings", is_tied, true);
  keys.flag("scale_decoder_outputs", model.scale_output, is_tied == true);
  model.tie_embeddings = model.scale_output;
  keys.only("is_encoder_decoder", true);
  keys.only("decoder_start_token_id", 0);
  keys.put("decoder_start_token_id", 0);
  keys.put("pad_token_id", 0);
}

struct Architecture {
  const char* model_type;  // It is the family's name too.
  void (*keys)(ConfigKeys&, ModelConfig&);
  std::vector<std::string> classes;            // That hold all of its weights. An export has the first.
  std::map<std::string, std::string> aliases;  // The class's `attribute_map`.
};

const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> all = {
      {"gpt2",
       gpt2_keys,
       {"GPT2LMHeadModel", "GPT2Model"},
       {{"hidden_size", "n_embd"},
        {"max_position_embeddings", "n_positions"},
        {"num_attention_heads", "n_head"},
        {"num_hidden_layers", "n_layer"}}},
      {"gpt_neo",
       gpt_neo_keys,
       {"GPTNeoForCausalLM", "GPTNeoModel"},
       {{"num_attention_heads", "num_heads"}, {"num_hidden_layers", "num_layers"}}},
      {"opt", opt_keys, {"OPTForCausalLM", "OPTModel"}},
      {"llama", llama_keys, {"LlamaForCausalLM", "LLaMAForCausalLM"}},
      {"qwen2", llama_keys, {"Qwen2ForCausalLM"}},
      {"mistral", llama_keys, {"MistralForCausalLM"}},
      {"bert", bert_keys, {"BertForMaskedLM", "BertForPreTraining"}},
      {"roberta", bert_keys, {"RobertaForMaskedLM"}},
      {"t5",
       t5_keys,
       {"T5ForConditionalGeneration", "T5WithLMHeadModel"},
       {{"hidden_size", "d_model"},
        {"num_attention_heads", "num_heads"},
        {"num_hidden_layers", "num_layers"},
        {"head_dim", "d_kv"}}}};
  return all;
}

const Architecture* architecture_of(const std::string& model_type) {
  const auto found = std::ranges::find(architectures(), model_type, &Architecture::model_type);
  return found != architectures().end() ? &*found : nullptr;
}

// transformers applies an alias last, so it overrides the key, but not a default that comes from the key.
void apply_aliases(const Architecture& architecture, Json& config) {
  if (config["model_type"] == "t5" && config.contains("num_hidden_layers") &&
      config["num_decoder_layers"].is_null()) {
    config["num_decoder_layers"] = config.value("num_layers", Json(6));
  }
  for (const auto& [alias, key] : architecture.aliases) {
    if (config.contains(alias)) {
      config[key] = config[alias];
    }
  }
}

Json written_keys(ModelConfig model) {
  ConfigKeys keys;
  architecture_of(model.family)->keys(keys, model);
  return keys.json();
}

// `source`, but with the keys whose values `model` has changed.
Json changed_in(Json source, const ModelConfig& model) {
  const Architecture& architecture = *architecture_of(model.family);
  const Json before = written_keys(completed(parse_hugging_face_config(source.dump(), "config.json")));
  const Json after = written_keys(model);
  const auto has_changed = [&](const std::string& key) {
    return before.value(key, Json()) != after.value(key, Json());
  };
  const bool has_other_rope = has_changed("rope_theta") || has_changed("rope_scaling");
  if (has_other_rope) {
    for (const char* key : {"rope_parameters", "rope_scaling", "original_max_position_embeddings"}) {
      source.erase(key);
    }
  }
  // These follow from other keys.
  if (has_changed("num_hidden_layers")) {
    source.erase("layer_types");
  }
  if (has_changed("attention_types")) {
    source.erase("attention_layers");
  }
  if (has_changed("feed_forward_proj")) {
    for (const char* key : {"dense_act_fn", "is_gated_act"}) {
      source.erase(key);
    }
  }
  for (const auto& [key, value] : after.items()) {
    // T5's two keys say which tensors there are, in ways that differ between releases.
    const bool is_t5_tie =
        model.family == "t5" && (key == "tie_word_embeddings" || key == "scale_decoder_outputs");
    const bool is_depth = key == "num_decoder_layers" && has_changed("num_layers");
    if (has_changed(key) || is_t5_tie || is_depth || (has_other_rope && key.starts_with("rope"))) {
      source[key] = value;
    }
  }
  for (const auto& [alias, key] : architecture.aliases) {
    if (source.contains(alias) && has_changed(key)) {
      source[alias] = source[key];
    }
  }
  return source;
}

Json end_tokens_json(const std::vector<int64_t>& tokens) {
  if (tokens.size() == 1) {
    return tokens.front();
  }
  return tokens.empty() ? Json() : Json(tokens);
}

Json config_from(std::string_view text) {
  try {
    return parse_object(text);
  } catch (const Malformed& error) {
    throw bad_input("the base model's config is damaged: {}; correct or remove it", error.what());
  }
}

ModelConfig read_keys(ConfigKeys keys) {
  const Json type = keys.get("model_type");
  const Architecture* architecture = type.is_string() ? architecture_of(type) : nullptr;
  if (architecture == nullptr) {
    std::vector<std::string> known;
    for (const Architecture& each : architectures()) {
      known.emplace_back(each.model_type);
    }
    throw keys.refuse("model_type", fmt::to_string(fmt::join(known, ", ")));
  }
  for (const Json& name : keys.get("architectures")) {
    if (!name.is_string() || std::ranges::count(architecture->classes, name.get<std::string>()) == 0) {
      throw keys.refuse("architectures", fmt::to_string(fmt::join(architecture->classes, " and ")));
    }
  }
  keys.only("quantization_config", nullptr);
  keys.only("auto_map", nullptr);
  keys.only("pruned_heads", Json::object());
  keys.only("add_cross_attention", false);

  apply_aliases(*architecture, keys.json());
  ModelConfig model{.family = type};
  architecture->keys(keys, model);
  model.sequence = model.positions;
  return model;
}

}  // namespace

ModelConfig parse_hugging_face_config(std::string_view text, const std::filesystem::path& file) {
  try {
    return read_keys({parse_object(text), file.string()});
  } catch (const Malformed& error) {
    throw bad_input("{} is damaged: {}; download it again", file.string(), error.what());
  } catch (const Json::exception& error) {
    throw bad_input("{} is damaged: {}; download it again", file.string(), error.what());
  }
}

ModelConfig read_hugging_face_config(const std::filesystem::path& folder) {
  return parse_hugging_face_config(read_bytes(folder / "config.json"), folder / "config.json");
}

bool ties_embeddings(const std::filesystem::path& folder) {
  const ModelConfig model = completed(read_hugging_face_config(folder));
  if (model.family != "t5") {
    return model.tie_embeddings == true;
  }
  return config_from(read_bytes(folder / "config.json")).value("tie_word_embeddings", true);
}

bool has_hugging_face_form(const ModelConfig& config) { return architecture_of(config.family) != nullptr; }

std::string hugging_face_config(const ModelConfig& config, const ExportDetails& details) {
  Json keys = details.source ? changed_in(config_from(*details.source), config) : written_keys(config);
  keys["model_type"] = config.family;
  keys["architectures"] = Json::array({architecture_of(config.family)->classes.front()});
  keys["dtype"] = keys["torch_dtype"] = details.dtype;
  if (!details.source) {
    keys["bos_token_id"] = details.begin_token ? Json(*details.begin_token) : Json();
  }
  if (!details.source || end_tokens_in(*details.source) != details.end_tokens) {
    keys["eos_token_id"] = end_tokens_json(details.end_tokens);
  }
  return keys.dump(2) + "\n";
}

std::vector<int64_t> end_tokens_in(std::string_view config) {
  std::vector<int64_t> tokens;
  for (const Json& token : config_from(config).value("eos_token_id", Json())) {
    if (token.is_number_integer()) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

std::string with_end_tokens(std::string_view config, const std::vector<int64_t>& tokens) {
  Json keys = config_from(config);
  keys["eos_token_id"] = end_tokens_json(tokens);
  return keys.dump(2) + "\n";
}

}  // namespace braid
