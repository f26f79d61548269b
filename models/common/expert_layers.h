// What the families with a mixture of experts share: its keys, and their forms in transformers.
#pragma once

#include "models/common/llama_like.h"
#include "parallel/nn/layers/experts.h"

namespace braid::models {

struct ExpertKeys {
  int64_t experts = 0;
  int64_t active_experts = 0;
  double balance_loss = -1;
};

/// The keys of `ExpertKeys`, followed by `more`. Pass them to `llama_like_keys`.
std::vector<ModelKey> expert_keys(const std::vector<ModelKey>& more = {});
/// For `Family::validate`.
void validate_experts(const GivenModelKeys& given, ModelConfig& model);

/// The mixture that the keys describe, whose experts are as wide as `mlp`.
ExpertsConfig experts_of(const ModelConfig& config);
/// `layer`, with that mixture as its MLP.
TransformerConfig with_experts(TransformerConfig layer, const ExpertsConfig& experts);

/// `count_key` has the number of experts, and `defaults` are those of transformers' class.
void map_expert_config(ConfigMapper& keys, ModelConfig& model, const std::string& count_key,
                       ExpertKeys defaults);

/// The names of a layer's experts in files that have a tensor for each expert's matrix, or that stack them as
/// transformers does in memory. `module` is the layer's mixture in the former.
void add_expert_names(TensorNames& names, int64_t layer, const std::string& module,
                      const std::array<std::string, 3>& gate_up_down);

}  // namespace braid::models
