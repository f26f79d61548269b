#include "data/tokenizers/settings.h"

#include <algorithm>

#include "support/files.h"
#include "support/text.h"

namespace braid::data::text {
namespace {

namespace fs = std::filesystem;

void read_special_tokens(const JsonValue& file, TokenizerSettings& settings) {
  for (const char* name : special_names) {
    if (file.has(name)) {
      settings.named[name] = file[name] ? added_token_from(file[name]) : AddedToken{};
    }
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    const auto add = [&](const std::string& /*name*/, const JsonValue& entry) {
      settings.added.push_back(added_token_from(entry));
      settings.added.back().is_special = true;
    };
    if (!file[key].is_list()) {
      file[key].each_member(add);
      continue;
    }
    for (const JsonValue& entry : file[key].items()) {
      add("", entry);
    }
  }
}

std::optional<std::string> chat_template_named(const JsonValue& entry, std::string_view name) {
  if (!entry.is_list()) {
    return entry && name == "default" ? std::optional(entry.string()) : std::nullopt;
  }
  for (const JsonValue& choice : entry.items()) {
    if (choice["name"].string() == name) {
      return choice["template"].string();
    }
  }
  return std::nullopt;
}

// transformers takes a model's "tool_use" template for chats that have tools. One template can do the same.
std::optional<std::string> chat_template_in(const FileSet& files, const JsonValue& config) {
  const auto find = [&](const char* file, const char* name) {
    if (files.contains(file)) {
      return std::optional(files.at(file));
    }
    return with_subject("tokenizer_config.json",
                        [&] { return chat_template_named(config["chat_template"], name); });
  };
  std::optional<std::string> usual = find("chat_template.jinja", "default");
  std::optional<std::string> for_tools = find(tool_template_name, "tool_use");
  if (!usual || !for_tools) {
    return usual;
  }
  for (std::string* source : {&*usual, &*for_tools}) {
    if (source->ends_with('\n')) {
      source->pop_back();
    }
  }
  return "{% if tools is none +%}" + *usual + "{%+ else +%}" + *for_tools + "{%+ endif %}";
}

void read_config(const JsonValue& config, TokenizerSettings& settings) {
  settings.config = config;

  const std::string name = lower_case(config["tokenizer_class"].string_or(""));
  settings.family = name.substr(0, name.find("tokenizer"));
  config["added_tokens_decoder"].each_member([&](const std::string& key, const JsonValue& entry) {
    const std::optional<int64_t> id = parse_integer(key);
    if (!id || *id < 0 || *id > INT32_MAX) {
      throw entry.error("its key must be an id");
    }
    settings.added.push_back(added_token_from(entry));
    settings.added.back().id = static_cast<Token>(*id);
  });
  read_special_tokens(config, settings);
}

}  // namespace

bool TokenizerSettings::flag_or(std::string_view key, bool otherwise) const {
  return with_subject("tokenizer_config.json", [&] { return config[key].boolean_or(otherwise); });
}

void TokenizerSettings::assume(const std::string& name, const std::string& content) {
  named.emplace(name, AddedToken{.content = content, .is_special = true});
}

AddedToken added_token_from(const JsonValue& entry) {
  if (entry.is_string()) {
    return {.content = entry.string(), .is_special = true};
  }
  const bool is_special = entry["special"].boolean_or(false);
  return {.content = entry["content"].string(),
          .id = entry["id"] ? std::optional(token_id_from(entry["id"])) : std::nullopt,
          .is_special = is_special,
          .is_normalized = entry["normalized"].boolean_or(!is_special),
          .is_single_word = entry["single_word"].boolean_or(false),
          .strips_left = entry["lstrip"].boolean_or(false),
          .strips_right = entry["rstrip"].boolean_or(false)};
}

std::string to_json(const AddedToken& token) {
  return fmt::format(
      R"({{"content": {}, "special": {}, "normalized": {}, "single_word": {}, "lstrip": {}, "rstrip": {}}})",
      in_quotes(token.content), token.is_special, token.is_normalized, token.is_single_word,
      token.strips_left, token.strips_right);
}

TokenizerSettings read_settings(const FileSet& files, const fs::path& folder) {
  const auto read_if_present = [&](const char* name, const std::function<void(const JsonValue&)>& read) {
    if (files.contains(name)) {
      with_subject((folder / name).string(), [&] { read(JsonValue::parse(files.at(name))); });
    }
  };
  TokenizerSettings settings;
  read_if_present("tokenizer_config.json", [&](const JsonValue& file) { read_config(file, settings); });
  // A config that lists the added tokens supersedes the two older files.
  const bool is_complete = settings.config.has("added_tokens_decoder");
  read_if_present("special_tokens_map.json", [&](const JsonValue& file) {
    const auto from_config = settings.named;
    read_special_tokens(file, settings);
    if (!is_complete) {
      return;
    }
    for (const auto& [name, token] : from_config) {
      settings.named[name] = token;
    }
  });
  if (!is_complete) {
    read_if_present("added_tokens.json", [&](const JsonValue& file) {
      file.each_member([&](const std::string& content, const JsonValue& id) {
        settings.added.push_back({.content = content, .id = token_id_from(id), .is_normalized = true});
      });
    });
  }
  std::ranges::stable_sort(settings.added, {},
                           [](const auto& token) { return token.id.value_or(INT32_MAX); });

  if (settings.family.empty()) {
    read_if_present("config.json",
                    [&](const JsonValue& file) { settings.family = file["model_type"].string_or(""); });
  }
  settings.chat_template = chat_template_in(files, settings.config);
  return settings;
}

std::string config_text(std::map<std::string, std::string> keys, const JsonValue& original) {
  // transformers would apply these to the tokenizer's file, which already says what it does.
  constexpr std::array superseded = {"add_bos_token",  "add_eos_token",        "add_prefix_space",
                                     "auto_map",       "chat_template",        "from_slow",
                                     "tokenizer_file", "vocab_file",           "merges_file",
                                     "backend",        "split_special_tokens", "fix_mistral_regex"};
  original.each_member([&](const std::string& key, const JsonValue& value) {
    if (std::ranges::count(superseded, key) == 0) {
      keys.try_emplace(key, value.dump());
    }
  });
  std::string text;
  for (const auto& [key, value] : keys) {
    text += fmt::format("{}\n  {}: {}", text.empty() ? '{' : ',', in_quotes(key), value);
  }
  return text + "\n}\n";
}

}  // namespace braid::data::text
