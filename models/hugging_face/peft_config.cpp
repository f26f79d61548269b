#include "models/hugging_face/peft_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "support/json.h"
#include "support/text.h"

namespace braid::models {
namespace {

constexpr const char* merging_advice =
    "merge the adapter with PEFT's merge_and_unload, and name the result in model.from";

// Whether an option is anything but null, false or empty, which all mean that PEFT does not use it.
bool is_switched_on(const JsonValue& option) {
  const nlohmann::json& value = option.raw();
  return !value.empty() && value != false &&
         !(value.is_string() && value.get_ref<const std::string&>().empty());
}

bool is_read_or_harmless(const std::string& option) {
  static const std::set<std::string> names = {
      "alpha_pattern", "base_model_name_or_path", "bias", "exclude_modules", "init_lora_weights",
      "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "peft_type", "r", "rank_pattern",
      "target_modules", "task_type", "trainable_token_indices", "use_rslora",
      // These describe the file, or how it was loaded.
      "auto_mapping", "fan_in_fan_out", "inference_mode", "peft_version", "revision", "runtime_config",
      // These matter only to a first initialization, or beside an option that is refused.
      "astra_config", "corda_config", "ensure_weight_tying", "eva_config", "loftq_config", "lora_ga_config",
      "megatron_core", "qalora_group_size"};
  return names.contains(option);
}

// Other methods also change the base model's weights, which the adapter then needs.
void check_initialization(const JsonValue& method) {
  const std::set<std::string> harmless = {"gaussian", "eva", "orthogonal"};
  if (method && !method.is_bool() && !harmless.contains(lower_case(method.string()))) {
    throw method.error(fmt::format(
        R"(Braid supports only true, false, "gaussian", "eva" and "orthogonal", which leave the base model as it is; {})",
        merging_advice));
  }
}

// A pattern is harmless if it only repeats the general value.
void check_pattern(const JsonValue& pattern, double general) {
  pattern.each_member([&](const std::string& /*module*/, const JsonValue& value) {
    if (value.number() != general) {
      throw value.error(fmt::format("Braid gives all layers one rank and alpha; {}", merging_advice));
    }
  });
}

void refuse_unsupported_options(const JsonValue& document, const LoraConfig& lora, bool is_for_imported) {
  if (document["bias"].string_or("none") != "none") {
    throw document["bias"].error(fmt::format("Braid trains no biases beside an adapter; {}", merging_advice));
  }
  const std::set<std::string> tasks = {"", "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"};
  const std::string task = document["task_type"].string_or("");
  if (!tasks.contains(task) && !(is_for_imported && task == peft_classification_task)) {
    throw document["task_type"].error(
        "Braid's models have no head for that task; use a language model's adapter");
  }
  check_initialization(document["init_lora_weights"]);
  if (const JsonValue parameters = document["target_parameters"]; parameters && is_switched_on(parameters)) {
    throw parameters.error(
        fmt::format("Braid adapts only linear layers, and neither experts nor routers; {}", merging_advice));
  }
  check_pattern(document["rank_pattern"], static_cast<double>(lora.rank));
  check_pattern(document["alpha_pattern"], lora.alpha);
  document.each_member([&](const std::string& name, const JsonValue& option) {
    const bool is_read = is_read_or_harmless(name) || (is_for_imported && name == "modules_to_save");
    if (!is_read && is_switched_on(option)) {
      throw option.error(fmt::format("Braid does not support that option; {}", merging_advice));
    }
  });
}

// One value stands for a list of it.
std::vector<JsonValue> one_or_many(const JsonValue& value) {
  return value.is_list() || !value ? value.items() : std::vector{value};
}

LoraTargets read_module_names(const JsonValue& value) {
  if (value.is_string()) {
    return lower_case(value.string()) == all_linear ? all_linear : value.string();
  }
  std::set<std::string> names;
  for (const JsonValue& name : value.items()) {
    names.insert(name.string());
  }
  return std::vector(names.begin(), names.end());
}

// Braid trains the same rows in every table, and only those of added tokens, whose ids are consecutive.
void read_token_indices(const JsonValue& option, PeftConfig& config) {
  const auto read_list = [&](const JsonValue& list) {
    const std::vector<JsonValue> items = list.items();
    const int64_t first = items.empty() ? 0 : items.front().integer(1, INT32_MAX / 2);
    Range ids{first, first};
    const bool is_run =
        std::ranges::all_of(items, [&](const JsonValue& item) { return item.integer() == ids.end++; });
    if (!is_run || ids.size() > data::NewTokens::max_count ||
        (!config.trained_tokens.empty() && ids != config.trained_tokens)) {
      throw list.error(fmt::format(
          "Braid trains only the rows of added tokens: up to {} consecutive ids, the same in each layer; {}",
          data::NewTokens::max_count, merging_advice));
    }
    config.trained_tokens = ids;
  };
  if (!option.is_object()) {
    return read_list(option);
  }
  option.each_member([&](const std::string& module, const JsonValue& list) {
    read_list(list);
    config.token_modules.push_back(module);
  });
}

nlohmann::json token_indices_json(const PeftConfig& config) {
  std::vector<int64_t> ids(config.trained_tokens.size());
  std::iota(ids.begin(), ids.end(), config.trained_tokens.begin);
  nlohmann::json by_module;
  for (const std::string& module : config.token_modules) {
    by_module[module] = ids;
  }
  return by_module.empty() ? nlohmann::json(ids) : by_module;
}

LoraConfig read_lora_options(const JsonValue& document) {
  const LoraConfig defaults;
  LoraConfig lora{.rank = document["r"].integer_or(defaults.rank, 1, LoraConfig::max_rank),
                  .alpha = document["lora_alpha"].number_or(defaults.alpha),
                  .dropout = document["lora_dropout"].number_or(defaults.dropout),
                  .rslora = document["use_rslora"].boolean_or(defaults.rslora),
                  .targets = read_module_names(document["target_modules"].required())};
  if (!std::isnormal(lora.alpha) || lora.alpha < 0 || lora.alpha > LoraConfig::max_alpha) {
    throw document["lora_alpha"].error(
        fmt::format("it must be above 0 and at most {}", LoraConfig::max_alpha));
  }
  if (lora.dropout < 0 || lora.dropout > 0.999999) {
    throw document["lora_dropout"].error("it must be at least 0 and below 1");
  }
  return lora;
}

}  // namespace

PeftConfig parse_peft_config(std::string_view text, const std::filesystem::path& file, bool is_for_imported) {
  const JsonValue document = JsonValue::parse(text, {.subject = file.string(), .max_bytes = 1 << 22});
  if (document["peft_type"].required().string() != "LORA") {
    throw document["peft_type"].error(fmt::format("Braid reads only \"LORA\" adapters; {}", merging_advice));
  }
  PeftConfig config{.lora = read_lora_options(document),
                    .excluded = read_module_names(document["exclude_modules"]),
                    .base_model = document["base_model_name_or_path"].string_or("")};
  refuse_unsupported_options(document, config.lora, is_for_imported);
  if (is_for_imported) {
    config.task = document["task_type"].string_or("");
    std::vector<std::string>& saved = config.lora.modules_to_save.emplace();
    for (const JsonValue& name : one_or_many(document["modules_to_save"])) {
      saved.push_back(name.string());
    }
  }
  read_token_indices(document["trainable_token_indices"], config);
  for (const JsonValue& layer : one_or_many(document["layers_to_transform"])) {
    config.layers.push_back(layer.integer(0));
  }
  for (const JsonValue& name : one_or_many(document["layers_pattern"])) {
    if (!name.string().empty()) {
      config.layer_lists.push_back(name.string());
    }
  }
  if (!config.layers.empty() && document["target_modules"].is_string()) {
    throw document["layers_to_transform"].error("it applies only to a list of target_modules");
  }
  return config;
}

std::string peft_config_text(const PeftConfig& config) {
  const auto or_null = [](const std::string& text) {
    return text.empty() ? nlohmann::json() : nlohmann::json(text);
  };
  const LoraConfig& lora = config.lora;
  // Some readers take only an integer.
  const nlohmann::json alpha = lora.alpha == std::floor(lora.alpha)
                                   ? nlohmann::json(static_cast<int64_t>(lora.alpha))
                                   : nlohmann::json(lora.alpha);
  nlohmann::json document{
      {"peft_type", "LORA"},
      {"task_type", or_null(config.task)},
      {"base_model_name_or_path", or_null(config.base_model)},
      {"revision", or_null(config.revision)},
      {"r", lora.rank},
      {"lora_alpha", alpha},
      {"lora_dropout", lora.dropout},
      {"use_rslora", lora.rslora},
      {"target_modules", std::visit([](const auto& value) { return nlohmann::json(value); }, lora.targets)},
      {"fan_in_fan_out", config.is_transposed},
      {"bias", "none"},
      {"inference_mode", true}};
  if (lora.modules_to_save && !lora.modules_to_save->empty()) {
    document["modules_to_save"] = *lora.modules_to_save;
  }
  if (!config.trained_tokens.empty()) {
    document["trainable_token_indices"] = token_indices_json(config);
  }
  return document.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

// As in PEFT, the first number that qualifies is the layer's, and a module that is named in full needs none.
bool is_in_chosen_layers(const PeftConfig& config, const std::string& module) {
  const auto* listed = std::get_if<std::vector<std::string>>(&config.lora.targets);
  if (config.layers.empty() || (listed != nullptr && std::ranges::count(*listed, module) > 0)) {
    return true;
  }
  const std::vector<std::string> parts = split_at(module, ".");
  std::string before;
  for (size_t index = 1; index + 1 < parts.size(); ++index) {
    before += "." + parts[index - 1];
    const auto is_list = [&](const std::string& name) { return before.ends_with("." + name); };
    const bool qualifies =
        config.layer_lists.empty() ? index > 1 : std::ranges::any_of(config.layer_lists, is_list);
    if (const std::optional<int64_t> number = parse_integer(parts[index]); number && qualifies) {
      return std::ranges::count(config.layers, *number) > 0;
    }
  }
  return false;
}

}  // namespace braid::models
