#include "config/schema/model_table.h"

#include <fmt/ranges.h>

#include "config/schema/lora_table.h"
#include "config/schema/new_tokens.h"
#include "config/toml/toml.h"
#include "data/corpus/downloads.h"
#include "data/tokenizers/tokenizer.h"
#include "models/common/imported_family.h"
#include "models/common/pretrained.h"
#include "models/common/rope.h"
#include "models/common/shared_keys.h"
#include "models/families.h"
#include "models/hugging_face/peft_config.h"
#include "support/checksum.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::config {
namespace {

// Those that belong to no family.
constexpr std::array<std::string_view, 6> general_keys{"preset",  "from",   "family",
                                                       "weights", "freeze", "add_tokens"};

// Reads a key that the table has, by its declared type.
struct ModelValueReader {
  template <class Value>
  models::ModelValue present(const std::optional<Value>& value) const {
    return section.required(key, value);
  }

  models::ModelValue operator()(const models::ModelKey::Integer& type) const {
    return present(section.integer(key, type.min, type.max));
  }
  models::ModelValue operator()(const models::ModelKey::Real& type) const {
    return present(section.number(key, {type.min, type.max}));
  }
  models::ModelValue operator()(const models::ModelKey::Flag& /*type*/) const {
    return present(section.flag(key));
  }
  models::ModelValue operator()(const models::ModelKey::Choice& type) const {
    return present(section.choice(key, type.names));
  }
  models::ModelValue operator()(const models::ModelKey::IntegerList& type) const {
    return present(section.integers<int64_t>(key, type.min));
  }
  models::ModelValue operator()(const models::ModelKey::RealList& /*type*/) const {
    return present(section.numbers(key, positive));
  }
  models::ModelValue operator()(const models::ModelKey::Text& /*type*/) const {
    return present(section.text(key));
  }
  models::ModelValue operator()(const models::ModelKey::Path& /*type*/) const {
    return data::local_data(section.required(key, section.path(key)), /*takes_folders=*/true);
  }

  const Section& section;
  const std::string& key;
};

// It throws if the table lacks the key.
void read_model_key(const Section& section, const models::ModelKey& key, models::ModelConfig& model) {
  key.field.set(model, std::visit(ModelValueReader{section, key.name}, key.type));
}

// A key's value as a manifest has it. It is empty if there is nothing to write.
std::string model_value_text(const models::ModelKey& key, const models::ModelValue& value) {
  return std::visit(
      [&]<class Type>(const Type& given) -> std::string {
        if constexpr (std::is_same_v<Type, std::monostate>) {
          return "";
        } else if constexpr (std::is_same_v<Type, std::filesystem::path>) {
          return given.empty() ? "" : fmt::format("{:?}", std::filesystem::absolute(given).string());
        } else if constexpr (std::is_same_v<Type, std::string>) {
          return std::holds_alternative<models::ModelKey::Choice>(key.type) ? given
                                                                            : fmt::format("{:?}", given);
        } else {
          return fmt::to_string(given);
        }
      },
      value);
}

models::ModelConfig read_preset(const Section& section, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& [known, model] : models::presets()) {
    if (plain_name(known) == plain_name(name)) {
      return model;
    }
    names.push_back(known);
  }
  throw section.reject("preset",
                       fmt::format("there is none of that name; did you mean \"{}\"? The presets are {}",
                                   nearest_name(name, names), fmt::join(names, ", ")));
}

models::ModelConfig read_pretrained_config(const Section& section, const std::filesystem::path& folder,
                                           const std::string& source) {
  if (!is_folder(folder)) {
    throw section.reject(
        "from",
        fmt::format("{} is not a folder; name one, or a model on the Hub, such as \"openai-community/gpt2\"",
                    folder.string()));
  }
  if (!models::has_model_config(folder) && !is_absent(folder / models::adapter_config_file)) {
    throw section.reject("from", "that is a PEFT adapter; name it in lora.from, and its base model here");
  }
  if (!models::has_model_config(folder)) {
    throw section.reject("from", fmt::format("{} has no config.json or graph.json; name a Hugging Face "
                                             "folder or an imported model, or for one of Braid's "
                                             "checkpoints use model.weights",
                                             folder.string()));
  }
  models::ModelConfig model = models::read_pretrained(folder, source, "set model.from to OUT");
  if (model.imported) {
    return model;
  }
  if (section.integer("heads", 1).value_or(model.heads) != model.heads) {
    throw section.reject("heads", fmt::format("the weights in {} were trained as {} heads; remove it",
                                              folder.string(), model.heads));
  }
  // The job's rate replaces all of the folder's.
  if (section.has("dropout")) {
    model.attention_dropout = model.embedding_dropout = -1;
  }
  return model;
}

std::optional<std::string> read_family_name(const Section& section) {
  const std::string given = section.has_string("family") ? section.text("family").value_or("") : "";
  for (const models::Family& family : models::all_families()) {
    if (std::ranges::count(family.aliases, plain_name(given), plain_name) > 0) {
      return family.name;
    }
  }
  return section.choice("family", models::family_names());
}

// What the other keys override. It has only a family if the job names neither a preset nor a folder.
models::ModelConfig read_base_model(const Section& section, const std::optional<std::string>& hub_name) {
  const auto preset = section.text("preset");
  const auto folder = section.path("from");
  if (preset && folder) {
    throw section.reject("preset", "model.from is set too; give only one of them");
  }
  models::ModelConfig model;
  if (preset) {
    model = read_preset(section, *preset);
  } else if (folder) {
    model = read_pretrained_config(section, *folder, hub_name.value_or(folder->string()));
  }
  if (model.imported && section.has("family")) {
    throw section.reject("family",
                         fmt::format("the model in {} is imported; remove it", model.imported->origin));
  }
  const auto family = read_family_name(section);
  if (folder && family && family != model.family) {
    throw section.reject("family",
                         fmt::format("the model in {} is {}; remove it", folder->string(), model.family));
  }
  if (preset && family) {
    // A preset may lend its shape to another family, which gets only the keys that it takes.
    for (const models::ModelKey& key : models::family_named(model.family).keys) {
      if (models::family_named(*family).find_key(key.name) == nullptr) {
        key.field.clear(model);
      }
    }
  }
  if (family || model.family.empty()) {
    model.family = section.required("family", family);
  }
  return model;
}

void refuse_keys_of_other_families(const Section& section, const models::Family& family) {
  for (const std::string& key : model_keys()) {
    if (!section.has(key) || family.find_key(key) != nullptr || std::ranges::count(general_keys, key) > 0) {
      continue;
    }
    if (family.is_imported) {
      throw section.reject(key,
                           "an imported model's graph fixes its sizes and rates; remove it, or change the "
                           "model in PyTorch and export it again");
    }
    std::vector<std::string> others = models::family_names();
    std::erase_if(
        others, [&](const std::string& name) { return models::family_named(name).find_key(key) == nullptr; });
    section.refuse_unless(
        false, key, fmt::format("the {} famil{}", fmt::join(others, ", "), others.size() > 1 ? "ies" : "y"));
  }
}

void check_heads(const Section& section, const models::ModelConfig& model) {
  if (model.head_size == 0 && model.hidden % model.heads != 0) {
    throw section.reject("heads", fmt::format("it must divide model.hidden, which is {}", model.hidden));
  }
  if (model.kv_heads > 0 && model.heads % model.kv_heads != 0) {
    throw section.reject("kv_heads", fmt::format("it must divide model.heads, which is {}", model.heads));
  }
}

models::GivenModelKeys given_model_keys(const Section& section) {
  return {
      .has = [&](const std::string& key) { return section.has(key); },
      .reject = [&](const std::string& key, const std::string& rule) { return section.reject(key, rule); },
      .require =
          [&](const std::string& key) {
            section.required(key, section.has(key) ? std::optional(true) : std::nullopt);
          }};
}

// Braid's own data formats read their sizes from the common fields, so a user's model must fill those too.
void copy_data_sizes(const Section& section, Task task, models::ModelConfig& model) {
  std::vector<std::string> names;
  if (is_text(task)) {
    names = {"vocab", "sequence"};
  }
  if (task == Task::source_to_target) {
    names.emplace_back("target_sequence");
  }
  if (task == Task::images) {
    names = {"classes", "image_size"};
  }
  for (const std::string& name : names) {
    const models::ModelKey key = models::common_key(name);
    const int64_t size = model.options.integer(name);
    if (section.has(name) || size < 1) {
      read_model_key(section, key, model);
    } else {
      key.field.set(model, size);
    }
  }
}

models::ModelConfig read_keys_over(models::ModelConfig model, const Section& section,
                                   const std::optional<std::filesystem::path>& tokenizer) {
  const models::Family& family = models::family_of(model);
  refuse_keys_of_other_families(section, family);

  const int64_t pretrained_positions = section.has("from") ? model.positions : 0;
  if (tokenizer && family.is_transformer() && model.vocab == 0 && !section.has("vocab")) {
    model.vocab = data::open_tokenizer(*tokenizer)->size();
  }
  for (const models::ModelKey& key : family.keys) {
    if (section.has(key.name) || (key.is_required && !key.field.is_set(model))) {
      read_model_key(section, key, model);
    }
  }

  // A user's model may have a key of that name.
  if (family.find_key("freeze") == nullptr) {
    model.freeze = section.texts("freeze", R"(["embedding.*"])");
  }

  if (family.is_transformer()) {
    check_heads(section, model);
  }
  if (family.validate) {
    family.validate(given_model_keys(section), model);
  }
  if (family.has_position_table && pretrained_positions > 0 && model.sequence > pretrained_positions) {
    throw section.reject("sequence", fmt::format("the model has learnt only {0} positions; use {0} or fewer",
                                                 pretrained_positions));
  }
  if (family.is_custom) {
    // A user's data format is given the model's options too, and expects their defaults.
    model = models::completed(std::move(model));
    copy_data_sizes(section, family.task, model);
  }
  return model;
}

SettingTexts graph_settings(const models::ImportedModel& imported) {
  return {{graph_checksum_key, checksum_of(imported.graph_text)},
          {constants_checksum_key, checksum_of(imported.constants_bytes)}};
}

// What a manifest's other settings override.
models::ModelConfig saved_base_model(const SettingTexts& saved, const std::filesystem::path& path,
                                     const std::shared_ptr<const models::ImportedModel>& imported) {
  if (!describes_imported_model(saved)) {
    const auto name = saved.find("model.family");
    return {.family = name != saved.end() ? name->second : ""};
  }
  if (!imported || !describes_graph(saved, *imported)) {
    throw bad_input("{} describes another graph than its checkpoint has", path.string());
  }
  return models::imported_config(imported);
}

}  // namespace

std::vector<std::string> model_keys() {
  std::vector<std::string> names(general_keys.begin(), general_keys.end());
  for (const models::Family& family : models::all_families()) {
    for (const models::ModelKey& key : family.keys) {
      if (std::ranges::count(names, key.name) == 0) {
        names.push_back(key.name);
      }
    }
  }
  return names;
}

models::ModelConfig read_model(const Section& section, const std::optional<std::filesystem::path>& tokenizer,
                               const std::optional<std::string>& hub_name) {
  return read_keys_over(read_base_model(section, hub_name), section, tokenizer);
}

std::optional<std::string> context_length_warning(const models::ModelConfig& pretrained) {
  if (models::family_of(pretrained).find_key("rope_factor") == nullptr) {
    return std::nullopt;
  }
  const auto rope = pretrained.own<models::RopeKeys>();
  const int64_t unscaled = rope.original_positions > 0 ? rope.original_positions : pretrained.positions;
  const auto longest =
      std::max(pretrained.positions,
               static_cast<int64_t>(std::min(rope.factor * static_cast<double>(unscaled), 1e15)));
  if (pretrained.sequence <= longest) {
    return std::nullopt;
  }
  return fmt::format(
      "model.sequence is {}, but the model's context length is {}, and it will predict poorly beyond that. "
      "Scale its positions with model.rope_factor, or raise model.positions to train them as they are",
      pretrained.sequence, longest);
}

std::map<std::string, std::string> model_settings(const models::ModelConfig& model) {
  std::map<std::string, std::string> settings{{"model.family", model.family}};
  const models::ModelConfig full = models::completed(model);
  for (const models::ModelKey& key : models::family_of(model).keys) {
    models::ModelConfig without = full;
    key.field.clear(without);
    const models::ModelValue value = key.field.get(full);
    const std::string text = model_value_text(key, value);
    const bool is_saved =
        key.is_required || key.is_always_saved || key.field.get(models::completed(without)) != value;
    if (is_saved && !text.empty()) {
      settings["model." + key.name] = text;
    }
  }
  if (model.imported) {
    settings.merge(graph_settings(*model.imported));
  }
  if (!model.freeze.empty()) {
    settings["model.freeze"] = toml_text(model.freeze);
  }
  if (!model.new_tokens.empty()) {
    settings[add_tokens_key] = toml_text(model.new_tokens.texts);
    settings[first_new_token_key] = fmt::to_string(model.new_tokens.first_id);
  }
  if (model.lora) {
    record_keys(settings, "lora", lora_keys(), LoraTable{*model.lora});
  }
  return settings;
}

std::optional<std::string> default_model_setting(const std::map<std::string, std::string>& settings,
                                                 std::string_view name) try {
  const models::ModelConfig model = models::completed(model_from_settings(settings, {}));
  const models::ModelKey* known = models::family_of(model).find_key(name);
  const std::string text = known != nullptr ? model_value_text(*known, known->field.get(model)) : "";
  return text.empty() ? std::nullopt : std::optional(text);
} catch (const Error&) {
  return std::nullopt;  // The model is an imported one, or of a family that this program lacks.
}

bool describes_imported_model(const std::map<std::string, std::string>& settings) {
  return settings.contains(graph_checksum_key) && settings.contains(constants_checksum_key);
}

bool describes_graph(const std::map<std::string, std::string>& settings,
                     const models::ImportedModel& imported) {
  return std::ranges::includes(settings, graph_settings(imported));
}

models::ModelConfig model_from_settings(const std::map<std::string, std::string>& saved,
                                        const std::filesystem::path& path,
                                        const std::shared_ptr<const models::ImportedModel>& imported) {
  const models::ModelConfig base = saved_base_model(saved, path, imported);
  const models::Family& family = models::family_of(base);
  Settings settings;
  for (const auto& [key, text] : saved) {
    if (key == "model.freeze" || key == add_tokens_key || key == first_new_token_key ||
        key.starts_with("lora.") ||
        (key.starts_with("model.") && family.find_key(key.substr(6)) != nullptr)) {
      apply_assignment(settings, fmt::format("{}={}", key, text));
    }
  }
  for (auto& [key, setting] : settings) {
    setting.origin = path.string();
  }
  models::ModelConfig model = read_keys_over(base, {settings, "model", path}, {});
  model.new_tokens = saved_new_tokens({settings, "model", path}, model);
  if (const Section lora(settings, "lora", path); lora.exists()) {
    LoraTable table;
    read_keys(lora, lora_keys(), table);
    model.lora = table;
  }
  return model;
}

bool fixed_model_keys_differ(const std::map<std::string, std::string>& saved,
                             const std::map<std::string, std::string>& now) {
  const auto differs = [&](const std::string& name) {
    const std::string key = "model." + name;
    return saved.contains(key) != now.contains(key) || (now.contains(key) && saved.at(key) != now.at(key));
  };
  if (differs("family") || describes_imported_model(now)) {
    return differs("family");
  }
  return std::ranges::any_of(models::family_named(now.at("model.family")).keys,
                             [&](const models::ModelKey& key) {
                               return key.on_resume == models::OnResume::fixed && differs(key.name);
                             });
}

}  // namespace braid::config
