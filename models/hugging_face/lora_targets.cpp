#include "models/hugging_face/lora_targets.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/tokenizers/characters/pattern.h"
#include "models/hugging_face/graph_modules.h"
#include "models/hugging_face/names.h"
#include "support/error.h"
#include "support/text.h"

namespace braid::models {
namespace {

std::string without_last_part(const std::string& name) { return name.substr(0, name.rfind('.')); }

std::vector<std::string> last_parts_of(const std::vector<std::string>& modules) {
  std::set<std::string> parts;
  for (const std::string& module : modules) {
    parts.insert(module.substr(module.rfind('.') + 1));
  }
  return {parts.begin(), parts.end()};
}

}  // namespace

ModuleList::ModuleList(const ModelConfig& config, const Model& model)
    : saved_(saved_modules(config)), has_experts_(!model.spec().expert_layers.empty()) {
  if (config.imported) {
    list_graph(config.imported->graph);
  } else {
    list_family(config, model);
  }
}

void ModuleList::list_graph(const Graph& graph) {
  names_ = module_names(graph);
  linear_weights_ = adaptable_layers(graph);
  only_by_name_ = layers_without_module(graph);
  for (const std::string& layer : only_by_name_) {
    if (std::ranges::count(names_, layer) == 0) {
      names_.push_back(layer);
    }
  }
  if (const std::optional<std::string> output = output_layer(graph)) {
    only_by_name_.insert(*output);
  }
  std::erase_if(names_, [&](const std::string& name) { return is_within(name, saved_); });
}

void ModuleList::list_family(const ModelConfig& config, const Model& model) {
  const TensorNames naming = tensor_names_of(config);
  std::vector<std::string> module_of;  // By parameter.
  std::set<std::string> seen;
  for (const ParameterSpec& parameter : model.spec().parameters) {
    const std::string layer = without_last_part(parameter.name);
    const auto renamed = naming.modules.find(layer);
    module_of.push_back(renamed != naming.modules.end() ? renamed->second : layer);
    if (seen.insert(module_of.back()).second) {
      names_.push_back(module_of.back());
    }
  }
  // A tied output layer has no parameter of its own.
  if (const std::string output = without_last_part(naming.output_weight);
      !naming.modules.empty() && !seen.contains(output)) {
    names_.push_back(output);
  }
  for (const ParameterRef stack : model.linear_weights()) {
    for (int weight = stack.first; weight < stack.first + stack.count; ++weight) {
      ParameterRef& fused =
          linear_weights_.try_emplace(module_of[weight], ParameterRef{weight}).first->second;
      if (weight > stack.first && weight == fused.first + fused.count) {
        ++fused.count;
      }
    }
  }
}

std::vector<std::string> ModuleList::matching(const LoraTargets& targets) const {
  std::function<bool(const std::string&)> matches;
  if (const auto* suffixes = std::get_if<std::vector<std::string>>(&targets)) {
    matches = [suffixes](const std::string& name) {
      return std::ranges::any_of(*suffixes,
                                 [&](const std::string& each) { return names_module(each, name); });
    };
  } else if (const auto& source = std::get<std::string>(targets); source == all_linear) {
    matches = [&](const std::string& name) {
      return linear_weights_.contains(name) && !only_by_name_.contains(name);
    };
  } else {
    // On its own first, so that an error shows it as it was written.
    data::text::compile_pattern(source);
    matches = [whole = data::text::compile_pattern(fmt::format("\\A(?:{})\\z", source))](
                  const std::string& name) { return whole(name, 0).has_value(); };
  }
  std::vector<std::string> found;
  std::ranges::copy_if(names_, std::back_inserter(found), matches);
  return found;
}

std::string ModuleList::advice() const {
  const std::vector<std::string> linear = matching(all_linear);
  const std::string saved =
      saved_.empty()
          ? ""
          : fmt::format(". By lora.modules_to_save, {} trains in full instead", fmt::join(saved_, " and "));
  if (linear.empty()) {
    return "the model has no linear layer to adapt" + saved;
  }
  return fmt::format(
      "{}use \"{}\", a list of some of {}, or a regular expression for whole names such as {}{}",
      has_experts_ ? "experts and routers cannot have adapters, so merge any that they have with PEFT, or "
                   : "",
      all_linear, last_parts_of(linear), linear.front(), saved);
}

std::vector<ParameterRef> ModuleList::adapted_weights(const LoraTargets& targets,
                                                      const std::string& subject) const {
  std::vector<std::string> modules;
  try {
    modules = matching(targets);
  } catch (const Error& error) {
    throw bad_input("{}: {}", subject, error.what());
  }
  if (const auto* suffixes = std::get_if<std::vector<std::string>>(&targets)) {
    for (const std::string& suffix : *suffixes) {
      if (matching(std::vector{suffix}).empty()) {
        throw bad_input("{} has {:?}, but the model has no such layer; {}", subject, suffix,
                        suffix == all_linear ? "write it without the brackets" : advice());
      }
    }
  } else if (modules.empty()) {
    const auto& pattern = std::get<std::string>(targets);
    throw bad_input("{} is {:?}, which matches no layer's whole name; {}", subject, pattern,
                    matching(std::vector{pattern}).empty() ? advice() : fmt::format("write [{:?}]", pattern));
  }
  std::vector<ParameterRef> weights;
  for (const std::string& module : modules) {
    if (!linear_weights_.contains(module)) {
      throw bad_input(
          "{} matches {}, but only linear layers other than the output layer can have an adapter, and none "
          "whose weight is tied; {}",
          subject, module, advice());
    }
    weights.push_back(linear_weights_.at(module));
  }
  std::ranges::sort(weights, {}, &ParameterRef::first);
  return weights;
}

std::vector<std::string> ModuleList::shortest_list(const std::vector<std::string>& modules) const {
  const std::vector<std::string> parts = last_parts_of(modules);
  // A number may also name a module without parameters, which the list lacks.
  const auto is_number = [](const std::string& part) { return parse_integer(part).has_value(); };
  return matching(parts) == modules && std::ranges::none_of(parts, is_number) ? parts : modules;
}

}  // namespace braid::models
