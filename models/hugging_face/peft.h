// The tensors of a LoRA adapter in PEFT's format.
#pragma once

#include "checkpoints/format/safetensors.h"
#include "models/hugging_face/names.h"
#include "models/hugging_face/peft_config.h"
#include "parallel/train_state.h"

namespace braid::models {

/// Those of `adapter_model.safetensors`: an A and a B for each of the spec's adapters, any rows of
/// new tokens, and the parameters of any modules that train in full.
std::vector<HuggingFaceTensor> peft_tensors(const ModelConfig& config, const ModelSpec& spec);

/// The config of a model that has adapters, apart from its base. It is bad input if PEFT cannot be
/// such a model.
PeftConfig peft_config_of(const ModelConfig& config);

/// The weights in an adapter's folder.
class PeftAdapter {
 public:
  /// Reads the header. It is bad input unless the file has exactly the spec's adapters, in their shapes. It
  /// need not have the rows of new tokens. The spec must outlive it.
  PeftAdapter(const std::filesystem::path& folder, const ModelConfig& config, const ModelSpec& spec);

  bool has(ParameterRef parameter) const { return locations_.contains(parameter.first); }
  /// Reads only what `rank` holds, and leaves the weights that the file lacks as they are.
  void load(parallel::Shards& weights, const parallel::Layout& layout, int rank) const;

 private:
  // A parameter is these elements of a tensor, once that is no longer transposed.
  struct Location {
    checkpoints::TensorEntry tensor;
    bool is_transposed = false;
    Range elements;
  };

  const ModelSpec& spec_;
  checkpoints::SafetensorsReader file_;
  std::map<int, Location> locations_;  // By parameter.
};

}  // namespace braid::models
