// An imported model as PyTorch and PEFT see it: a `state_dict`, and the modules that its names imply.
#pragma once

#include <set>

#include "models/config.h"
#include "models/imported/imported_model.h"

namespace braid::models {

/// The modules that PEFT trains in full for sequence classification.
inline std::vector<std::string> peft_head_names() { return {"classifier", "score", "pre_classifier"}; }

/// Whether `suffix` is the module's name, or its last parts.
bool names_module(const std::string& suffix, const std::string& module);
/// Whether a module or a tensor is one of `modules`, or lies inside one.
bool is_within(const std::string& name, const std::vector<std::string>& modules);

/// "encoder.fc" for "encoder.fc.weight". A tensor of any other name stands for itself.
std::string layer_of_tensor(const std::string& tensor);

/// The entries of the `state_dict` that are no parameters of the graph, under each of their names.
std::map<std::string, checkpoints::RawTensor> state_dict_constants(const ImportedModel& imported);

/// Every module that has a parameter in it, in the model's order.
std::vector<std::string> module_names(const Graph& graph);

/// The weights that can have an adapter, by layer: those that are not tied, and that only linear layers use.
std::map<std::string, ParameterRef> adaptable_layers(const Graph& graph);
/// Those of them that PEFT cannot adapt, as no `nn.Linear` is called. `nn.MultiheadAttention` has two.
std::set<std::string> layers_without_module(const Graph& graph);
/// The layer that gives the logits. A model whose task is "custom" has none.
std::optional<std::string> output_layer(const Graph& graph);

/// The outermost modules that `suffixes` name.
std::vector<std::string> modules_named(const Graph& graph, const std::vector<std::string>& suffixes);
/// The full names of the modules that train beside LoRA's adapters. It is empty unless the model is imported
/// and has adapters. It is bad input if `lora.modules_to_save` names a module that is missing or tied.
std::vector<std::string> saved_modules(const ModelConfig& config);

}  // namespace braid::models
