#include "config/schema/lora_table.h"

#include "config/toml/toml.h"
#include "models/hugging_face/graph_modules.h"
#include "models/hugging_face/peft_config.h"
#include "models/new_tokens.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::config {
namespace {

struct LoraTargetsValue {
  static std::optional<models::LoraTargets> read(const Section& section, const std::string& key) {
    if (!section.has(key)) {
      return std::nullopt;
    }
    std::vector<std::string> names = section.texts(key, R"(["q_proj", "v_proj"])");
    if (section.has_string(key)) {
      return lower_case(names.front()) == models::all_linear ? models::all_linear : names.front();
    }
    if (names.empty()) {
      throw section.reject(key, R"(LoRA needs a layer to adapt; name some, or write "all-linear")");
    }
    std::ranges::sort(names);
    return names;
  }

  static std::optional<std::string> text(const models::LoraTargets& targets) {
    return std::visit([](const auto& value) { return toml_text(Setting::Value(value)); }, targets);
  }
};

struct ModuleNamesValue {
  using Names = std::optional<std::vector<std::string>>;

  static Names read(const Section& section, const std::string& key) {
    if (!section.has(key)) {
      return std::nullopt;
    }
    std::vector<std::string> names = section.texts(key, R"(["classifier"])");
    std::ranges::sort(names);
    return names;
  }

  static std::optional<std::string> text(const Names& names) {
    return names ? std::optional(toml_text(*names)) : std::nullopt;
  }
};

std::set<std::string> modules_saved_by(models::ModelConfig model, const models::LoraConfig& lora) {
  model.lora = lora;
  const std::vector<std::string> modules = models::saved_modules(model);
  return {modules.begin(), modules.end()};
}

// The adapter's weights mean nothing under another rank, scale or choice of layers.
void refuse_contradictions(const Section& section, const LoraTable& given, const models::LoraConfig& adapter,
                           const models::ModelConfig& model) {
  for (const JobKey<LoraTable>& key : lora_keys()) {
    const std::optional<std::string> theirs = key.value.text(LoraTable{adapter});
    if (key.resume != ResumeRule::refused || !section.has(key.name) || key.value.text(given) == theirs) {
      continue;
    }
    if (key.name == "targets" && models::select_the_same_layers(model, given.targets, adapter.targets)) {
      continue;
    }
    if (key.name == "modules_to_save" && modules_saved_by(model, given) == modules_saved_by(model, adapter)) {
      continue;
    }
    throw section.reject(key.name, fmt::format("the adapter in {} has {:.200}; remove it",
                                               given.from.value_or("").string(), theirs.value_or("")));
  }
}

bool is_another_hub_model(const std::string& base, const std::string& model) {
  const auto last_part = [](const std::string& name) { return lower_case(name.substr(name.rfind('/') + 1)); };
  return models::is_hub_name(base) && last_part(base) != last_part(model);
}

bool is_another_folder(const std::filesystem::path& base, const std::filesystem::path& model) {
  std::error_code error;
  return base.is_absolute() && !std::filesystem::equivalent(base, model, error) && !error && !is_absent(base);
}

}  // namespace

const JobKeys<LoraTable>& lora_keys() {
  static const JobKeys<LoraTable> keys = {
      {.name = "rank",
       .value = {&LoraTable::rank, IntegerValue(1, LoraTable::max_rank)},
       .help = "The rank of each adapter",
       .manifest = InManifest::always},
      {.name = "alpha",
       .value = {&LoraTable::alpha, NumberValue({smallest_positive, LoraTable::max_alpha})},
       .help = "An adapter's output is scaled by alpha / rank",
       .manifest = InManifest::always},
      {.name = "rslora",
       .value = {&LoraTable::rslora, FlagValue()},
       .help = "Rank-stabilized LoRA: scale by alpha / √rank instead"},
      {.name = "dropout",
       .value = {&LoraTable::dropout, NumberValue(below_one)},
       .help = "The dropout rate on each adapter's input",
       .resume = ResumeRule::branches},
      {.name = "targets",
       .value = {&LoraTable::targets, LoraTargetsValue()},
       .help = "The layers to adapt",
       .manifest = InManifest::always},
      {.name = "modules_to_save",
       .value = {&LoraTable::modules_to_save, ModuleNamesValue()},
       .help = "The modules of an imported model that train in full",
       .default_note = "a classifier's head"},
      {.name = "from",
       .value = {&LoraTable::from, PathValue()},
       .help = "A PEFT adapter's folder to start from",
       .path = PathKind::path,
       .resume = ResumeRule::no_effect}};
  return keys;
}

void read_lora(const Section& section, Job& job) {
  if (!section.exists()) {
    return;
  }
  LoraTable table;
  read_keys(section, lora_keys(), table);
  section.refuse_unless(job.model.imported != nullptr, "modules_to_save", "imported models");
  if (!table.from) {
    job.model.lora = table;
    return;
  }
  if (is_absent(*table.from)) {
    throw section.reject("from",
                         fmt::format("there is no folder {}; an adapter on the Hub must be downloaded first",
                                     table.from->string()));
  }
  if (is_absent(*table.from / models::adapter_config_file)) {
    throw section.reject("from", fmt::format("{} has no {}; name a folder that PEFT's save_pretrained or "
                                             "`braid checkpoint export --adapter` has written",
                                             table.from->string(), models::adapter_config_file));
  }
  models::AdapterSummary adapter = models::inspect_adapter(*table.from, job.model);
  job.model.lora = adapter.lora;
  refuse_contradictions(section, table, adapter.lora, job.model);
  if (section.has("dropout")) {
    job.model.lora->dropout = table.dropout;
  }
  models::add_tokens(job.model, adapter.new_tokens);
  job.adapter_folder = table.from;
  job.adapter_checksum = adapter.checksum;
  job.adapter_base = adapter.base_model;
}

// It is no error, as a model may have been renamed or copied, and an adapter may be moved on purpose.
std::optional<std::string> adapter_base_warning(const Job& job) {
  const bool differs = job.hub_model
                           ? is_another_hub_model(job.adapter_base, job.hub_model->name)
                           : job.model_folder && is_another_folder(job.adapter_base, *job.model_folder);
  if (!differs) {
    return std::nullopt;
  }
  return fmt::format("the adapter in lora.from was trained on {}, but model.from is {}", job.adapter_base,
                     job.hub_model ? job.hub_model->name : job.model_folder.value_or("").string());
}

}  // namespace braid::config
