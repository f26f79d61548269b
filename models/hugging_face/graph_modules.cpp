#include "models/hugging_face/graph_modules.h"

#include <algorithm>
#include <ranges>

#include "support/error.h"
#include "support/text.h"

namespace braid::models {
namespace {

// The exporter starts the names of all other constants with it.
constexpr std::string_view own_constant_prefix = "braid/";

std::string parent_module(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

// The names in an argument, which may be one name, a list of them, or absent.
std::vector<std::string> names_in_argument(const GraphNode& node, const std::string& key) {
  const auto argument = node.arguments.find(key);
  if (argument == node.arguments.end()) {
    return {};
  }
  const auto* list = argument->second.get_if<NodeArgument::List>();
  std::vector<std::string> names;
  for (const NodeArgument& item : list != nullptr ? *list : NodeArgument::List{argument->second}) {
    if (const auto* name = item.get_if<std::string>()) {
      names.push_back(*name);
    }
  }
  return names;
}

std::map<std::string, std::string> tensors_by_parameter(const Graph& graph) {
  std::map<std::string, std::string> tensors;
  for (const GraphParameter& parameter : graph.parameters) {
    tensors[parameter.name] = parameter.tensor;
  }
  return tensors;
}

std::map<std::string, ParameterRef> stacks_by_tensor(const Graph& graph) {
  std::map<std::string, ParameterRef> stacks;
  for (int index = 0; index < std::ssize(graph.parameters); ++index) {
    ++stacks.try_emplace(graph.parameters[index].tensor, ParameterRef{index, 0}).first->second.count;
  }
  return stacks;
}

std::vector<std::string> default_saved_modules(const Graph& graph) {
  if (graph.task != Task::text_classes && graph.task != Task::images) {
    return {};
  }
  std::vector<std::string> modules = modules_named(graph, peft_head_names());
  if (const std::optional<std::string> output = output_layer(graph); output && !is_within(*output, modules)) {
    modules.push_back(*output);
  }
  return modules;
}

void require_modules_exist(const Graph& graph, const std::vector<std::string>& suffixes) {
  const std::vector<std::string> modules = module_names(graph);
  for (const std::string& suffix : suffixes) {
    if (std::ranges::any_of(modules,
                            [&](const std::string& module) { return names_module(suffix, module); })) {
      continue;
    }
    throw bad_input(
        "lora.modules_to_save has {:?}, but {} has no such module with parameters; {}", suffix, graph.name,
        modules.empty() ? "remove it" : fmt::format("did you mean {:?}?", nearest_name(suffix, modules)));
  }
}

// PEFT would untie them, by training a copy of the module.
void refuse_tied_modules(const Graph& graph, const std::vector<std::string>& modules) {
  for (const auto& [alias, tensor] : graph.aliases) {
    if (is_within(alias, modules) || is_within(tensor, modules)) {
      throw bad_input(
          "{} is tied to {}, so its module cannot train in full beside LoRA's adapters; give "
          "lora.modules_to_save a list without it",
          alias, tensor);
    }
  }
}

}  // namespace

bool names_module(const std::string& suffix, const std::string& module) {
  return module == suffix || module.ends_with("." + suffix);
}

bool is_within(const std::string& name, const std::vector<std::string>& modules) {
  return std::ranges::any_of(
      modules, [&](const std::string& module) { return name == module || name.starts_with(module + "."); });
}

std::string layer_of_tensor(const std::string& tensor) {
  return tensor.ends_with(".weight") ? parent_module(tensor) : tensor;
}

std::map<std::string, checkpoints::RawTensor> state_dict_constants(const ImportedModel& imported) {
  std::map<std::string, checkpoints::RawTensor> constants = imported.constants;
  for (const auto& [alias, tensor] : imported.graph.aliases) {
    if (const auto found = imported.constants.find(tensor); found != imported.constants.end()) {
      constants.try_emplace(alias, found->second);
    }
  }
  const std::map<std::string, ParameterRef> parameters = stacks_by_tensor(imported.graph);
  std::erase_if(constants, [&](const auto& constant) {
    return constant.first.starts_with(own_constant_prefix) || parameters.contains(constant.first);
  });
  return constants;
}

std::vector<std::string> module_names(const Graph& graph) {
  std::vector<std::string> names;
  std::set<std::string> seen;
  const auto add_parents = [&](const std::string& tensor) {
    for (size_t dot = tensor.find('.'); dot != std::string::npos; dot = tensor.find('.', dot + 1)) {
      if (seen.insert(tensor.substr(0, dot)).second) {
        names.push_back(tensor.substr(0, dot));
      }
    }
  };
  std::ranges::for_each(graph.parameters, add_parents, &GraphParameter::tensor);
  std::ranges::for_each(std::views::keys(graph.aliases), add_parents);
  return names;
}

std::map<std::string, ParameterRef> adaptable_layers(const Graph& graph) {
  std::map<std::string, std::string> tensor_of = tensors_by_parameter(graph);
  std::map<std::string, ParameterRef> stacks = stacks_by_tensor(graph);
  std::set<std::string> multiplied;
  std::set<std::string> used_otherwise;
  for (const GraphBlock& block : graph.blocks) {
    for (const GraphNode& node : block.nodes) {
      for (const std::string& name : names_in_argument(node, "weights")) {
        (node.op == "braid.linear" ? multiplied : used_otherwise).insert(tensor_of[name]);
      }
      for (const char* key : {"weight", "parameter"}) {
        for (const std::string& name : names_in_argument(node, key)) {
          used_otherwise.insert(tensor_of[name]);
        }
      }
    }
  }
  for (const auto& [alias, tensor] : graph.aliases) {
    used_otherwise.insert(tensor);
  }
  std::map<std::string, ParameterRef> layers;
  for (const std::string& tensor : multiplied) {
    if (!used_otherwise.contains(tensor) && stacks[tensor]) {
      layers[layer_of_tensor(tensor)] = stacks[tensor];
    }
  }
  return layers;
}

std::set<std::string> layers_without_module(const Graph& graph) {
  std::set<std::string> attentions;
  for (const GraphParameter& parameter : graph.parameters) {
    if (parameter.tensor.ends_with("_proj_weight")) {
      attentions.insert(parent_module(parameter.tensor));
    }
  }
  std::set<std::string> layers;
  for (const auto& [layer, weight] : adaptable_layers(graph)) {
    if (layer == graph.parameters[weight.first].tensor ||
        (names_module("out_proj", layer) && attentions.contains(parent_module(layer)))) {
      layers.insert(layer);
    }
  }
  return layers;
}

std::optional<std::string> output_layer(const Graph& graph) {
  if (graph.task == Task::custom) {
    return std::nullopt;
  }
  for (const GraphBlock& block : std::views::reverse(graph.blocks)) {
    for (const GraphNode& node : std::views::reverse(block.nodes)) {
      const bool has_one_weight = node.op == "braid.predict_tokens" || node.op == "braid.convolution";
      const std::vector<std::string> weights = names_in_argument(node, has_one_weight ? "weight" : "weights");
      if (!weights.empty()) {
        return layer_of_tensor(tensors_by_parameter(graph)[weights.back()]);
      }
    }
  }
  return std::nullopt;
}

std::vector<std::string> modules_named(const Graph& graph, const std::vector<std::string>& suffixes) {
  std::vector<std::string> modules;
  for (const std::string& module : module_names(graph)) {
    const auto names_it = [&](const std::string& suffix) { return names_module(suffix, module); };
    if (std::ranges::any_of(suffixes, names_it) && !is_within(module, modules)) {
      modules.push_back(module);
    }
  }
  return modules;
}

std::vector<std::string> saved_modules(const ModelConfig& config) {
  if (!config.imported || !config.lora) {
    return {};
  }
  const Graph& graph = config.imported->graph;
  const std::optional<std::vector<std::string>>& given = config.lora->modules_to_save;
  if (given) {
    require_modules_exist(graph, *given);
  }
  std::vector<std::string> modules = given ? modules_named(graph, *given) : default_saved_modules(graph);
  refuse_tied_modules(graph, modules);
  return modules;
}

}  // namespace braid::models
