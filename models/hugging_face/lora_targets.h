// Finds the layers that LoRA's targets name, by PEFT's rules.
#pragma once

#include "models/config.h"
#include "parallel/nn/model.h"

namespace braid::models {

struct Graph;

/// A model's modules under their names in transformers, such as "model.layers.0.self_attn.q_proj". A family
/// that transformers lacks keeps Braid's names, and an imported model has PyTorch's.
class ModuleList {
 public:
  ModuleList(const ModelConfig& config, const Model& model);

  /// The modules that match, in the model's order. Not all need be linear layers.
  std::vector<std::string> matching(const LoraTargets& targets) const;
  /// Their weights. It is bad input if a target matches nothing, or a module that cannot have an adapter.
  /// `subject` is for messages.
  std::vector<ParameterRef> adapted_weights(const LoraTargets& targets, const std::string& subject) const;
  /// A list that selects the same modules: their names' last parts if those do, and otherwise the full names.
  std::vector<std::string> shortest_list(const std::vector<std::string>& modules) const;

 private:
  void list_family(const ModelConfig& config, const Model& model);
  void list_graph(const Graph& graph);
  std::string advice() const;

  std::vector<std::string> names_;
  std::map<std::string, ParameterRef> linear_weights_;  // By module.
  std::set<std::string> only_by_name_;                  // Those that "all-linear" leaves out.
  std::vector<std::string> saved_;                      // They train in full, so nothing in them matches.
  bool has_experts_;
};

}  // namespace braid::models
