#pragma once

#include "models/config.h"
#include "parallel/plan/spec.h"

namespace braid {

/// A tensor of a Hugging Face folder.
struct ForeignTensor {
  std::string name;
  std::vector<int> parameters;  ///< Of the spec, stacked along their first dimension.
  bool is_transposed = false;
  bool is_copy = false;  ///< transformers wants it under a second name.

  Shape shape(const ModelSpec& spec) const;
};

/// Each parameter is in one that is not a copy. A family that transformers lacks keeps Braid's names.
std::vector<ForeignTensor> foreign_tensors(const ModelConfig& config, const ModelSpec& spec);

/// The names that files have for a tensor, the usual one first. Where the embedding and the output layer are
/// `tied`, a file may keep either.
std::vector<std::string> spellings_of(const std::string& name, const ModelConfig& config, bool tied);

}  // namespace braid
