// Builds a family's model, and applies [lora], `model.add_tokens` and `model.freeze` to it.
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "models/families.h"
#include "models/hugging_face/lora_targets.h"
#include "models/new_tokens.h"
#include "support/text.h"

namespace braid::models {
namespace {

// Those of the first block of each name, which stands for "layer.1" and the rest.
std::vector<std::string> typical_parameter_names(const ModelSpec& spec) {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const ParameterSpec& parameter : spec.parameters) {
    std::string without_numbers = parameter.name;
    std::erase_if(without_numbers, [](char letter) { return letter >= '0' && letter <= '9'; });
    if (seen.insert(without_numbers).second) {
      names.push_back(parameter.name);
    }
  }
  return names;
}

// LoRA freezes all of the base model.
std::vector<int> frozen_parameters(const ModelConfig& config, const ModelSpec& spec) {
  std::vector<int> frozen;
  std::set<std::string> matched;
  for (int index = 0; index < std::ssize(spec.parameters); ++index) {
    const ParameterSpec& parameter = spec.parameters[index];
    bool is_frozen = config.lora && !parameter.is_adapter;
    for (const std::string& pattern : config.freeze) {
      if (::fnmatch(pattern.c_str(), parameter.name.c_str(), 0) == 0) {
        matched.insert(pattern);
        is_frozen = true;
      }
    }
    if (is_frozen) {
      frozen.push_back(index);
    }
  }
  for (const std::string& pattern : config.freeze) {
    if (!matched.contains(pattern)) {
      throw bad_input(
          "model.freeze has {:?}, which matches no parameter; a pattern must match a whole name, and * "
          "stands for any text. The model has {}, and the same in any further layers",
          pattern, fmt::join(typical_parameter_names(spec), ", "));
    }
  }
  return frozen;
}

}  // namespace

std::unique_ptr<Model> build_model(const ModelConfig& config, Precision precision) {
  auto model = std::make_unique<Model>(precision);
  family_named(config.family).build(*model, completed(config));
  model->check();
  if (const std::optional<LoraConfig>& lora = config.lora) {
    model->add_adapters(ModuleList(config, *model).adapted_weights(lora->targets, "lora.targets"),
                        {.rank = lora->rank, .scale = lora->scale(), .dropout = lora->dropout});
  }
  const std::vector<int> frozen = frozen_parameters(config, model->spec());
  for (const int index : frozen) {
    const ParameterSpec& parameter = model->spec().parameters[index];
    if (!config.new_tokens.empty() && has_row_per_token(parameter) && parameter.shape.size() == 2) {
      model->add_token_rows({index}, config.new_tokens.ids());
    }
  }
  model->freeze(frozen);
  if (!config.freeze.empty() && model->spec().trained_parameter_count() == 0) {
    throw bad_input("model.freeze is {}, which leaves nothing to train; freeze fewer parameters",
                    config.freeze);
  }
  return model;
}

}  // namespace braid::models
