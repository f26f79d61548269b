// Builds a family's model, and applies [lora], `model.add_tokens` and `model.freeze` to it.
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "models/families.h"
#include "models/hugging_face/graph_modules.h"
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

// Null for an adapter's parameter, and unless the model is imported.
const GraphParameter* in_graph(const ModelConfig& config, int index) {
  return config.imported && index < std::ssize(config.imported->graph.parameters)
             ? &config.imported->graph.parameters[index]
             : nullptr;
}

// Its own, and for an imported model those of its tensor in the `state_dict`.
std::vector<std::string> freezable_names(const ModelConfig& config, const ModelSpec& spec, int index) {
  std::vector<std::string> names{spec.parameters[index].name};
  if (const GraphParameter* imported = in_graph(config, index)) {
    names.push_back(imported->tensor);
    for (const auto& [alias, tensor] : config.imported->graph.aliases) {
      if (tensor == imported->tensor) {
        names.push_back(alias);
      }
    }
  }
  return names;
}

// LoRA freezes all of the base model, apart from the modules that it saves.
std::vector<int> frozen_parameters(const ModelConfig& config, const ModelSpec& spec) {
  std::vector<int> frozen;
  std::set<std::string> matched;
  const std::vector<std::string> saved = saved_modules(config);
  for (int index = 0; index < std::ssize(spec.parameters); ++index) {
    bool is_frozen = config.lora && !spec.parameters[index].is_adapter;
    if (const GraphParameter* imported = in_graph(config, index)) {
      is_frozen =
          imported->role == ParameterRole::frozen || (is_frozen && !is_within(imported->tensor, saved));
    }
    for (const std::string& pattern : config.freeze) {
      const auto matches = [&](const std::string& name) {
        return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
      };
      if (std::ranges::any_of(freezable_names(config, spec, index), matches)) {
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
  family_of(config).build(*model, completed(config));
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
