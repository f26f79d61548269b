#include "config/model_table.h"

#include <fmt/ranges.h>

#include "config/options_table.h"
#include "config/toml.h"
#include "data/tokenizers/tokenizer.h"
#include "models/families.h"
#include "models/hugging_face/config.h"
#include "models/presets.h"
#include "support/files.h"
#include "support/text.h"

namespace braid {
namespace {

using Config = ModelConfig;

constexpr int64_t widest = 1 << 24;  // Keeps every product of sizes within 64 bits.

struct Count {
  int64_t Config::* field;
  int64_t least = 1;
  int64_t most = widest;
};

struct Real {
  double Config::* field;
  Bounds bounds = positive;
};

struct Flag {
  std::optional<bool> Config::* field;
};

struct ActivationName {
  std::string Config::* field = &Config::activation;
};

struct Counts {
  std::vector<int64_t> Config::* field;
};

enum class Takers { all, transformers, images, some };

struct Key {
  std::string name;
  Takers takers;
  std::variant<Count, Real, Flag, ActivationName, Counts> type;
  bool is_required = false;
};

const std::vector<Key>& keys() {
  using enum Takers;
  static const std::vector<Key> table = {
      {"layers", transformers, Count{&Config::layers, 1, 1024}, true},
      {"hidden", transformers, Count{&Config::hidden, 1, 1 << 17}, true},
      {"heads", transformers, Count{&Config::heads}, true},
      {"vocab", transformers, Count{&Config::vocab}, true},
      {"sequence", transformers, Count{&Config::sequence, 1, 1 << 21}, true},
      {"mlp", transformers, Count{&Config::mlp}},
      {"positions", transformers, Count{&Config::positions}},
      {"tie_embeddings", transformers, Flag{&Config::tie_embeddings}},
      {"activation", transformers, ActivationName{}},
      {"dropout", all, Real{&Config::dropout, below_one}},
      {"attention_dropout", transformers, Real{&Config::attention_dropout, below_one}},
      {"embedding_dropout", transformers, Real{&Config::embedding_dropout, below_one}},
      {"norm_eps", all, Real{&Config::norm_eps}},
      {"kv_heads", some, Count{&Config::kv_heads}},
      {"head_size", some, Count{&Config::head_size, 1, 1 << 12}},
      {"pad_token", some, Count{&Config::pad_token, 0}},
      {"window", some, Count{&Config::window}},
      {"rope_theta", some, Real{&Config::rope_theta}},
      {"rope_factor", some, Real{&Config::rope_factor}},
      {"rope_original_positions", some, Count{&Config::rope_original_positions}},
      {"rope_low_turns", some, Real{&Config::rope_low_turns}},
      {"rope_high_turns", some, Real{&Config::rope_high_turns}},
      {"post_norm", some, Flag{&Config::post_norm}},
      {"embedding_size", some, Count{&Config::embedding_size, 1, 1 << 17}},
      {"token_types", some, Count{&Config::token_types}},
      {"decoder_layers", some, Count{&Config::decoder_layers, 1, 1024}},
      {"target_sequence", some, Count{&Config::target_sequence, 1, 1 << 21}},
      {"position_buckets", some, Count{&Config::position_buckets, 4}},
      {"max_distance", some, Count{&Config::max_distance}},
      {"scale_output", some, Flag{&Config::scale_output}},
      {"depth", images, Count{&Config::depth, 10, 1024}},
      {"stages", images, Counts{&Config::stages}},
      {"width", images, Count{&Config::width, 1, 1 << 14}, true},
      {"classes", images, Count{&Config::classes}, true},
      {"image_size", images, Count{&Config::image_size, 1, 1 << 13}},
      {"norm_group", images, Count{&Config::norm_group}}};
  return table;
}

bool takes(const Family& family, const std::string& name) {
  if (family.options) {
    return family.options->values.contains(name);
  }
  const auto key = std::ranges::find(keys(), name, &Key::name);
  if (key == keys().end()) {
    return false;
  }
  if (key->takers == Takers::some) {
    return std::ranges::count(family.keys, name) > 0;
  }
  return key->takers == Takers::all || (key->takers == Takers::transformers) == family.is_transformer();
}

auto read_model_value(const Section& section, const std::string& key, const Count& type) {
  return section.integer(key, type.least, type.most);
}
auto read_model_value(const Section& section, const std::string& key, const Real& type) {
  return section.number(key, type.bounds);
}
auto read_model_value(const Section& section, const std::string& key, const Flag& /*type*/) {
  return section.flag(key);
}
auto read_model_value(const Section& section, const std::string& key, const Counts& /*type*/) {
  return section.whole_numbers<int64_t>(key, 1);
}
auto read_model_value(const Section& section, const std::string& key, const ActivationName& /*type*/) {
  return section.choice(key, {activation_names.begin(), activation_names.end()});
}

template <class Value>
std::string model_value_text(const Value& value) {
  return fmt::to_string(value);
}
std::string model_value_text(const std::optional<bool>& flag) { return fmt::to_string(flag == true); }

Config read_preset(const Section& section, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& [known, model] : presets()) {
    if (plain_name(known) == plain_name(name)) {
      return model;
    }
    names.push_back(known);
  }
  throw section.reject("preset",
                       fmt::format("there is none of that name; did you mean \"{}\"? The presets are {}",
                                   nearest_name(name, names), fmt::join(names, ", ")));
}

Config read_folder(const Section& section, const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    throw section.reject(
        "from",
        fmt::format("{} is not a folder; name one, or a model on the Hub, such as \"openai-community/gpt2\"",
                    folder.string()));
  }
  if (is_absent(folder / "config.json")) {
    throw section.reject(
        "from", fmt::format("{} has no config.json; name a Hugging Face folder, or for one of Braid's "
                            "checkpoints use model.weights",
                            folder.string()));
  }
  Config model = read_hugging_face_config(folder);
  if (section.integer("heads", 1).value_or(model.heads) != model.heads) {
    throw section.reject("heads", fmt::format("the weights in {} were trained as {} heads; remove it",
                                              folder.string(), model.heads));
  }
  if (section.has("dropout")) {
    model.attention_dropout = model.embedding_dropout = -1;
  }
  return model;
}

void drop_keys_foreign_to(const Family& family, Config& model) {
  for (const Key& key : keys()) {
    if (key.takers != Takers::some || takes(family, key.name)) {
      continue;
    }
    std::visit([&](const auto& type) { model.*type.field = Config().*type.field; }, key.type);
  }
}

// What the other keys override. It has only a family if the job names neither a preset nor a folder.
Config read_base(const Section& section) {
  const auto preset = section.text("preset");
  const auto folder = section.path("from");
  if (preset && folder) {
    throw section.reject("preset", "model.from is set too; give only one of them");
  }
  Config model = preset ? read_preset(section, *preset) : folder ? read_folder(section, *folder) : Config();
  const bool is_neo =
      section.has_string("family") && plain_name(section.text("family").value_or("")) == "gptneo";
  const auto family = is_neo ? "gpt_neo" : section.choice("family", family_names());
  if (folder && family && family != model.family) {
    throw section.reject("family",
                         fmt::format("the model in {} is {}; remove it", folder->string(), model.family));
  }
  if (preset && family && family != model.family) {
    drop_keys_foreign_to(family_named(*family), model);
  }
  if (family || model.family.empty()) {
    model.family = section.required("family", family);
  }
  return model;
}

void check_transformer(const Section& section, const Config& model, int64_t saved_positions) {
  if (model.head_size == 0 && model.hidden % model.heads != 0) {
    throw section.reject("heads", fmt::format("it must divide model.hidden, which is {}", model.hidden));
  }
  if (model.kv_heads > 0 && model.heads % model.kv_heads != 0) {
    throw section.reject("kv_heads", fmt::format("it must divide model.heads, which is {}", model.heads));
  }
  const Family& family = family_named(model.family);
  if (family.task == Task::masked_tokens && model.activation.ends_with("glu")) {
    throw section.reject("activation", "this family's cannot be gated");
  }
  const bool has_table = !takes(family, "rope_theta") && !takes(family, "max_distance");
  if (has_table && saved_positions > 0 && model.sequence > saved_positions) {
    throw section.reject("sequence", fmt::format("the model has learnt only {0} positions; use {0} or fewer",
                                                 saved_positions));
  }
}

void check_images(const Section& section, Config& model) {
  if (section.has("depth") && section.has("stages")) {
    throw section.reject("stages",
                         "model.depth is set too; give depth for the CIFAR form, or stages for bottlenecks");
  }
  if (section.has("depth")) {
    model.stages.clear();
  }
  if (section.has("stages")) {
    model.depth = 0;
  }
  if (section.has("stages") &&
      (model.stages.empty() || model.stages.size() > 6 || std::ranges::max(model.stages) > 1024)) {
    throw section.reject("stages",
                         "it must count the bottlenecks of one to six stages, such as [3, 4, 6, 3]");
  }
  if (model.stages.empty() && model.depth == 0) {
    section.required("depth", std::optional<int>());
  }
  if (model.stages.empty() && model.depth % 6 != 4) {
    throw section.reject("depth", "it must be 4 more than a multiple of 6, such as 16, 28 or 40");
  }
}

// Braid's own data formats read these from a user's model.
void adopt_sizes(const Section& section, Task task, Config& model) {
  std::vector<std::string> needed;
  if (is_text(task)) {
    needed = {"vocab", "sequence"};
  }
  if (task == Task::source_to_target) {
    needed.emplace_back("target_sequence");
  }
  if (task == Task::images) {
    needed = {"classes", "image_size"};
  }
  for (const std::string& name : needed) {
    const Count& count = std::get<Count>(std::ranges::find(keys(), name, &Key::name)->type);
    model.*count.field = section.integer(name, count.least, count.most).value_or(model.options.integer(name));
    if (model.*count.field < count.least) {
      section.required(name, std::optional<int>());
    }
  }
}

}  // namespace

std::vector<std::string> model_keys() {
  std::vector<std::string> names{"preset", "from", "family", "weights"};
  for (const Key& key : keys()) {
    names.push_back(key.name);
  }
  for (const std::string& name : family_names()) {
    for (const auto& [key, value] : family_named(name).options.value_or(Options()).values) {
      names.push_back(key);
    }
  }
  return names;
}

Config read_model(const Section& section, const std::optional<std::filesystem::path>& tokenizer) {
  Config model = read_base(section);
  const Family& family = family_named(model.family);
  for (const std::string& key : model_keys()) {
    if (!section.has(key)) {
      continue;
    }
    std::vector<std::string> takers = family_names();
    std::erase_if(takers, [&](const std::string& name) { return !takes(family_named(name), key); });
    section.refuse_unless(
        takers.empty() || takes(family, key), key,
        fmt::format("the {} famil{}", fmt::join(takers, ", "), takers.size() > 1 ? "ies" : "y"));
  }
  if (family.options) {
    model.options = read_options(section, *family.options);
    adopt_sizes(section, family.task, model);
    return model;
  }

  const int64_t saved_positions = section.has("from") ? model.positions : 0;
  if (tokenizer && model.vocab == 0 && !section.has("vocab")) {
    model.vocab = open_tokenizer(*tokenizer)->size();
  }
  for (const Key& key : keys()) {
    std::visit(
        [&](const auto& type) {
          const auto value = read_model_value(section, key.name, type);
          const bool is_lacking =
              key.is_required && takes(family, key.name) && model.*type.field == Config().*type.field;
          if (value || is_lacking) {
            model.*type.field = section.required(key.name, value);
          }
        },
        key.type);
  }
  family.is_transformer() ? check_transformer(section, model, saved_positions) : check_images(section, model);
  return model;
}

std::map<std::string, std::string> model_settings(const Config& model) {
  std::map<std::string, std::string> all = option_settings(model.options, "model.");
  all["model.family"] = model.family;
  const Family& family = family_named(model.family);
  const Config whole = completed(model);
  for (const Key& key : keys()) {
    if (family.options || !takes(family, key.name)) {
      continue;
    }
    std::visit(
        [&](const auto& type) {
          Config without = whole;
          without.*type.field = Config().*type.field;
          const bool is_telling =
              key.name == "dropout" || (key.name == "head_size" && whole.hidden % whole.heads != 0);
          if (key.is_required || is_telling || completed(without).*type.field != whole.*type.field) {
            all["model." + key.name] = model_value_text(whole.*type.field);
          }
        },
        key.type);
  }
  return all;
}

Config model_from_settings(const std::map<std::string, std::string>& saved,
                           const std::filesystem::path& path) {
  const auto name = saved.find("model.family");
  const Family& family = family_named(name != saved.end() ? name->second : std::string_view());
  Settings settings;
  for (const auto& [key, text] : saved) {
    if (key == "model.family" || (key.starts_with("model.") && takes(family, key.substr(6)))) {
      apply_assignment(settings, fmt::format("{}={}", key, text));
    }
  }
  for (auto& [key, setting] : settings) {
    setting.origin = path.string();
  }
  return read_model({settings, "model", path});
}

}  // namespace braid
