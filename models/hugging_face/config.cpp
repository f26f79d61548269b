#include "models/hugging_face/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "models/families.h"
#include "models/hugging_face/config_mapper.h"
#include "support/files.h"

namespace braid::models {
namespace {

using Json = ConfigMapper::Json;

JsonValue parse_within_limits(std::string_view text, const std::string& subject, const char* advice) {
  return JsonValue::parse(
      text,
      {.subject = subject + " is damaged", .advice = advice, .max_depth = 16, .max_bytes = 100'000'000});
}

const Family* family_within(const Json& multimodal) {
  const Json type = multimodal.value("model_type", Json());
  const auto found = std::ranges::find_if(all_families(), [&](const Family& family) {
    return family.hugging_face && !family.hugging_face->multimodal_type.empty() &&
           type == family.hugging_face->multimodal_type;
  });
  return found != all_families().end() ? &*found : nullptr;
}

// A multimodal config's `text_config`, with the outer keys that apply to it. Any other config is left as it
// is.
Json language_model_config(const Json& config) {
  const Family* family = family_within(config);
  const Json text = config.value("text_config", Json());
  if (family == nullptr || !text.is_object()) {
    return config;
  }
  Json keys{{"model_type", family->name}};
  keys.update(text);
  for (const char* key : {"architectures", "auto_map", "quantization_config", "tie_word_embeddings",
                          "bos_token_id", "eos_token_id"}) {
    if (!config.value(key, Json()).is_null()) {
      keys[key] = config[key];
    }
  }
  return keys;
}

Json base_model_config(std::string_view text) {
  return parse_within_limits(text, "the base model's config", "correct or remove it").raw();
}

ConfigMapper config_reader(std::string_view text, const std::filesystem::path& file) {
  const JsonValue config = parse_hugging_face_json(text, file);
  ConfigMapper outer(config, file.string());
  const Family* family = family_within(config.raw());
  if (family == nullptr) {
    return outer;
  }
  if (!config["text_config"].is_object()) {
    throw outer.invalid("text_config", "an object there");
  }
  outer.nested("text_config").require("model_type", family->name);
  return {JsonValue::from(language_model_config(config.raw()), {.subject = file.string()}), file.string()};
}

const HuggingFaceAdapter& adapter_of(const std::string& family) {
  const std::optional<HuggingFaceAdapter>& adapter = family_named(family).hugging_face;
  if (!adapter) {
    throw failure("transformers has no {} model", family);
  }
  return *adapter;
}

std::string read_model_type(const ConfigMapper& keys) {
  std::vector<std::string> known;
  for (const Family& family : all_families()) {
    if (family.hugging_face) {
      known.push_back(family.name);
    }
  }
  const JsonValue type = keys.given("model_type");
  if (!type.is_string()) {
    throw keys.invalid("model_type", fmt::to_string(fmt::join(known, ", ")));
  }
  if (std::ranges::count(known, type.string()) == 0) {
    throw keys.unsupported("model_type", fmt::to_string(fmt::join(known, ", ")));
  }
  return type.string();
}

void refuse_key(const ConfigMapper& keys, const std::string& key) {
  if (keys.given(key)) {
    throw keys.invalid(key, "models without it");
  }
}

// An entry is "module.Class", after an optional "repository--". The tokenizer is read from its own files.
void refuse_custom_code(const ConfigMapper& keys, const HuggingFaceAdapter& adapter) {
  if (adapter.adopted_modules.empty()) {
    refuse_key(keys, "auto_map");
    return;
  }
  const ConfigMapper classes = keys.nested("auto_map");
  keys.given("auto_map").each_member([&](const std::string& key, const JsonValue& value) {
    const std::string name = value.is_string() ? value.string() : "";
    const size_t dashes = name.rfind("--");
    const std::string path = dashes == std::string::npos ? name : name.substr(dashes + 2);
    if (key != "AutoTokenizer" &&
        std::ranges::count(adapter.adopted_modules, path.substr(0, path.find('.'))) == 0) {
      throw classes.invalid(key,
                            fmt::format("the classes of {}", fmt::join(adapter.adopted_modules, " and ")));
    }
  });
}

ModelConfig read_config_keys(ConfigMapper& keys) {
  refuse_key(keys, "quantization_config");
  ModelConfig model{.family = read_model_type(keys)};
  const HuggingFaceAdapter& adapter = adapter_of(model.family);
  for (const Json& name : keys.value_or("architectures", {})) {
    if (!name.is_string() || std::ranges::count(adapter.classes, name.get<std::string>()) == 0) {
      throw keys.unsupported("architectures", fmt::to_string(fmt::join(adapter.classes, " and ")));
    }
  }
  refuse_custom_code(keys, adapter);
  keys.require("pruned_heads", Json::object());
  keys.require("add_cross_attention", false);

  adapter.map_config(keys, model);
  model.sequence = model.positions;
  return model;
}

ConfigMapper write_config_keys(const ModelConfig& config) {
  ModelConfig model = completed(config);
  ConfigMapper keys;
  keys.derived_from("layer_types", {"num_hidden_layers"});
  adapter_of(model.family).map_config(keys, model);
  return keys;
}

Json end_tokens_json(const std::vector<int64_t>& tokens) {
  if (tokens.size() == 1) {
    return tokens.front();
  }
  return tokens.empty() ? Json() : Json(tokens);
}

}  // namespace

JsonValue parse_hugging_face_json(std::string_view text, const std::filesystem::path& file) {
  return parse_within_limits(text, file.string(), "download it again");
}

ModelConfig parse_hugging_face_config(std::string_view text, const std::filesystem::path& file) {
  ConfigMapper keys = config_reader(text, file);
  return read_config_keys(keys);
}

ModelConfig read_hugging_face_config(const std::filesystem::path& folder) {
  return parse_hugging_face_config(read_bytes(folder / "config.json"), folder / "config.json");
}

bool ties_embeddings(const std::filesystem::path& folder) {
  ConfigMapper keys = config_reader(read_bytes(folder / "config.json"), folder / "config.json");
  read_config_keys(keys);
  return keys.has_tied_embeddings();
}

bool has_hugging_face_form(const ModelConfig& config) { return family_of(config).hugging_face.has_value(); }

std::string hugging_face_config(const ModelConfig& config, const ExportDetails& details) {
  const ConfigMapper mapped = write_config_keys(config);
  Json keys = mapped.written();
  if (details.source) {
    const Json source = language_model_config(base_model_config(*details.source));
    const ModelConfig base = parse_hugging_face_config(*details.source, "config.json");
    keys = mapped.updated(source, write_config_keys(base).written());
    keys.erase("auto_map");  // The export has no code, and needs none.
  } else {
    keys["bos_token_id"] = details.begin_token ? Json(*details.begin_token) : Json();
  }
  keys["model_type"] = config.family;
  keys["architectures"] = Json::array({adapter_of(config.family).classes.front()});
  keys["dtype"] = keys["torch_dtype"] = details.dtype;
  if (!details.source || end_tokens_in(*details.source) != details.end_tokens) {
    keys["eos_token_id"] = end_tokens_json(details.end_tokens);
  }
  return keys.dump(2) + "\n";
}

std::string imported_hugging_face_config(const ExportDetails& details) {
  const std::string source = details.source.value_or("{}");
  Json keys = base_model_config(source);
  keys["dtype"] = keys["torch_dtype"] = details.dtype;
  if (end_tokens_in(source) != details.end_tokens) {
    keys["eos_token_id"] = end_tokens_json(details.end_tokens);
  }
  return keys.dump(2) + "\n";
}

std::vector<int64_t> end_tokens_in(std::string_view config) {
  std::vector<int64_t> tokens;
  // The library iterates over a single number as over a list of one.
  for (const Json& token : language_model_config(base_model_config(config)).value("eos_token_id", Json())) {
    if (token.is_number_integer()) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

std::string with_end_tokens(std::string_view config, const std::vector<int64_t>& tokens) {
  Json keys = base_model_config(config);
  keys["eos_token_id"] = end_tokens_json(tokens);
  return keys.dump(2) + "\n";
}

}  // namespace braid::models
