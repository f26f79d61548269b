// Maps Braid's parameters to the tensors of a Hugging Face folder.
#pragma once

#include "models/config.h"
#include "parallel/plan/spec.h"

namespace braid::models {

/// From Braid's names to transformers', without the ".weight" or ".bias".
using ModuleNames = std::map<std::string, std::string>;

/// How a stack of experts lies in files that have a tensor for each matrix: "MODULE.EXPERT.MATRIX.weight".
struct ExpertNames {
  std::vector<std::string> matrices;  ///< Each expert's, in the order of the stack.
  std::string stacked;                ///< The name under which a file may hold the whole stack instead.
};

/// What a family declares. All the members after `modules` hold transformers' names.
struct TensorNames {
  /// Consecutive parameters that map to one name, as q, k and v may, are stacked into one tensor.
  ModuleNames modules;
  /// The output layer's weight, which a file may hold in place of a tied embedding.
  std::string output_weight = "lm_head.weight";
  /// The start of the names, which the files of a model that was saved without its head leave out.
  std::string base_model_prefix;
  /// Matrices whose names start with this are stored as [inputs, outputs], as in transformers' `Conv1D`.
  std::string transposed_prefix;
  /// Other names under which a file may hold a tensor.
  std::map<std::string, std::vector<std::string>> alternatives;
  /// A second name under which an export also writes a tensor.
  std::map<std::string, std::string> copies;
  /// What an export divides a tensor by, to fold in a scale that transformers lacks.
  std::map<std::string, double> export_divisors;
  /// By the name of Braid's parameter. A stack that is not here is one tensor.
  std::map<std::string, ExpertNames> experts;

  /// Adds the `parts` of each of `count` layers. `ours` and `theirs` come before the layer's number.
  void add_layers(int64_t count, const std::string& ours, const std::string& theirs,
                  const ModuleNames& parts);

  /// All the names that files have for a tensor, the usual one first. Where the embedding and the output
  /// layer are `tied`, a file may hold either.
  std::vector<std::string> spellings(const std::string& name, bool tied) const;
};

/// It is empty for a family that transformers lacks. An imported model has only `alternatives`.
TensorNames tensor_names_of(const ModelConfig& config);

/// A tensor of a Hugging Face folder.
struct HuggingFaceTensor {
  std::string name;
  std::vector<int> parameters;  ///< Indices into the spec's, stacked along their first dimension.
  bool is_transposed = false;
  bool is_copy = false;  ///< It is another tensor, which transformers also wants under this name.
  double export_divisor = 1;
  std::optional<Share> matrix;  ///< If set, it is only this one of the matrices in a stack of experts.

  Shape shape(const ModelSpec& spec) const;
};

/// Each element of a parameter is in exactly one that is not a copy. A family that transformers lacks keeps
/// Braid's names, and an imported model has those of its `state_dict`. Experts are stacked if their family
/// stores them so, or if `is_stored` knows the stack's name.
std::vector<HuggingFaceTensor> hugging_face_tensors(
    const ModelConfig& config, const ModelSpec& spec,
    const std::function<bool(const std::string&)>& is_stored = {});

}  // namespace braid::models
