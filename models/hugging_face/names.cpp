#include "models/hugging_face/names.h"

#include <algorithm>

#include "models/families.h"
#include "models/hugging_face/config.h"
#include "models/imported/imported_model.h"

namespace braid::models {
namespace {

std::string renamed_parameter(const std::string& parameter, const TensorNames& names,
                              const std::string& family) {
  const size_t dot = parameter.rfind('.');
  const std::string layer = parameter.substr(0, dot);
  const auto found = names.modules.find(layer);
  if (found == names.modules.end()) {
    throw bad_input(
        "the model has {}, but transformers' {} has no such layer; check the keys beside model.from", layer,
        family);
  }
  return found->second + parameter.substr(dot);
}

std::vector<std::string> with_alternatives(const std::string& name, const TensorNames& names) {
  std::vector<std::string> all{name};
  if (const auto found = names.alternatives.find(name); found != names.alternatives.end()) {
    all.insert(all.end(), found->second.begin(), found->second.end());
  }
  return all;
}

void add_expert_matrices(std::vector<HuggingFaceTensor>& tensors, int parameter, int64_t experts,
                         const std::string& module, const std::vector<std::string>& matrices) {
  const auto count = static_cast<int>(experts * std::ssize(matrices));
  for (int index = 0; index < count; ++index) {
    tensors.push_back({.name = fmt::format("{}.{}.{}.weight", module, index / matrices.size(),
                                           matrices[index % matrices.size()]),
                       .parameters = {parameter},
                       .matrix = Share{index, count}});
  }
}

std::vector<HuggingFaceTensor> imported_tensors(const Graph& graph) {
  std::vector<HuggingFaceTensor> tensors;
  std::map<std::string, size_t> places;
  for (int index = 0; index < std::ssize(graph.parameters); ++index) {
    const GraphParameter& parameter = graph.parameters[index];
    if (places.try_emplace(parameter.tensor, tensors.size()).second) {
      tensors.push_back({.name = parameter.tensor, .is_transposed = parameter.is_transposed});
    }
    tensors[places.at(parameter.tensor)].parameters.push_back(index);
  }
  for (const auto& [alias, name] : graph.aliases) {
    if (places.contains(name) && !places.contains(alias)) {
      HuggingFaceTensor copy = tensors[places.at(name)];
      copy.name = alias;
      copy.is_copy = true;
      tensors.push_back(std::move(copy));
    }
  }
  return tensors;
}

}  // namespace

void TensorNames::add_layers(int64_t count, const std::string& ours, const std::string& theirs,
                             const ModuleNames& parts) {
  for (int64_t layer = 0; layer < count; ++layer) {
    for (const auto& [our_part, their_part] : parts) {
      modules[fmt::format("{}.{}.{}", ours, layer, our_part)] =
          fmt::format("{}.{}.{}", theirs, layer, their_part);
    }
  }
}

std::vector<std::string> TensorNames::spellings(const std::string& name, bool tied) const {
  std::vector<std::string> names = with_alternatives(name, *this);
  if (tied) {
    const std::string embedding = modules.at("embedding.tokens") + ".weight";
    if (name == embedding || name == output_weight) {
      std::ranges::copy(with_alternatives(name == embedding ? output_weight : embedding, *this),
                        std::back_inserter(names));
    }
  }
  // transformers reads TensorFlow's names for these in any model.
  for (const auto& [usual, old] :
       {std::pair("LayerNorm.weight", "LayerNorm.gamma"), {"LayerNorm.bias", "LayerNorm.beta"}}) {
    if (name.ends_with(usual)) {
      names.push_back(name.substr(0, name.rfind(usual)) + old);
    }
  }
  for (const std::string& full : std::vector(names)) {
    if (!base_model_prefix.empty() && full.starts_with(base_model_prefix)) {
      names.push_back(full.substr(base_model_prefix.size()));
    }
  }
  return names;
}

TensorNames tensor_names_of(const ModelConfig& config) {
  if (config.imported) {
    TensorNames names{.output_weight = ""};
    for (const auto& [alias, name] : config.imported->graph.aliases) {
      names.alternatives[name].push_back(alias);
    }
    return names;
  }
  const std::optional<HuggingFaceAdapter>& adapter = family_of(config).hugging_face;
  return adapter ? adapter->tensor_names(completed(config)) : TensorNames();
}

Shape HuggingFaceTensor::shape(const ModelSpec& spec) const {
  Shape stacked = spec.parameters[parameters.front()].shape;
  if (spec.parameters[parameters.front()].has_experts) {
    const int64_t rows = element_count(stacked) / stacked.back();
    return matrix ? Shape{rows / matrix->parts, stacked.back()}
                  : Shape{stacked[0], rows / stacked[0], stacked.back()};
  }
  for (size_t part = 1; part < parameters.size(); ++part) {
    stacked[0] += spec.parameters[parameters[part]].shape[0];
  }
  if (is_transposed) {
    std::ranges::reverse(stacked);
  }
  return stacked;
}

std::vector<HuggingFaceTensor> hugging_face_tensors(
    const ModelConfig& config, const ModelSpec& spec,
    const std::function<bool(const std::string&)>& is_stored) {
  if (config.imported) {
    return imported_tensors(config.imported->graph);
  }
  const bool is_renamed = has_hugging_face_form(config);
  const TensorNames names = tensor_names_of(config);
  std::vector<HuggingFaceTensor> tensors;
  for (int index = 0; index < std::ssize(spec.parameters); ++index) {
    const ParameterSpec& parameter = spec.parameters[index];
    if (parameter.is_adapter) {
      continue;
    }
    const std::string name =
        is_renamed ? renamed_parameter(parameter.name, names, config.family) : parameter.name;
    if (const auto experts = names.experts.find(parameter.name);
        is_renamed && experts != names.experts.end()) {
      const auto& [matrices, stacked] = experts->second;
      if (is_stored && is_stored(stacked)) {
        tensors.push_back({.name = stacked, .parameters = {index}});
      } else {
        add_expert_matrices(tensors, index, parameter.shape[0], name.substr(0, name.rfind('.')), matrices);
      }
      continue;
    }
    if (tensors.empty() || tensors.back().name != name) {
      const auto divisor = names.export_divisors.find(name);
      tensors.push_back({.name = name,
                         .is_transposed = parameter.shape.size() == 2 && !names.transposed_prefix.empty() &&
                                          name.starts_with(names.transposed_prefix),
                         .export_divisor = divisor != names.export_divisors.end() ? divisor->second : 1});
    }
    tensors.back().parameters.push_back(index);
    if (const auto copy = names.copies.find(name); copy != names.copies.end()) {
      tensors.push_back({.name = copy->second, .parameters = {index}, .is_copy = true});
    }
  }
  return tensors;
}

}  // namespace braid::models
