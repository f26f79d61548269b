// Reads and writes PEFT's `adapter_config.json`. It needs no tensors; peft.h has those.
#pragma once

#include <filesystem>

#include "models/config.h"

namespace braid::models {

inline constexpr const char* adapter_config_file = "adapter_config.json";
inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";
inline constexpr const char* peft_classification_task = "SEQ_CLS";

/// The options of PEFT's `LoraConfig` that Braid follows.
struct PeftConfig {
  LoraConfig lora;
  LoraTargets excluded = std::vector<std::string>();
  std::vector<int64_t> layers;           ///< If not empty, a list of targets applies only in these.
  std::vector<std::string> layer_lists;  ///< What comes before a layer's number. If empty, anything may.
  /// `trainable_token_indices`: the rows that train, and the modules that they train in. No module stands for
  /// the embedding, with any layer that is tied to it.
  Range trained_tokens;
  std::vector<std::string> token_modules;
  std::string base_model;  ///< A name on the Hub or a path. Empty if it is unknown.
  std::string revision;
  std::string task;
  bool is_transposed = false;  ///< The base model stores its weights as [inputs, outputs].
};

/// An option that would change the result is bad input unless it is followed, and so is an unknown one that
/// is set. `file` is for messages. Only the adapter of an imported model may have `modules_to_save`, or the
/// task of classification.
PeftConfig parse_peft_config(std::string_view text, const std::filesystem::path& file,
                             bool is_for_imported = false);
/// The targets must not need `excluded` or `layers`.
std::string peft_config_text(const PeftConfig& config);

/// Whether `config.layers` admits a module, by its full name.
bool is_in_chosen_layers(const PeftConfig& config, const std::string& module);

/// What a job takes from the adapter that it starts from.
struct AdapterSummary {
  LoraConfig lora;             ///< Its targets select exactly the modules that the adapter has.
  data::NewTokens new_tokens;  ///< Those whose rows it has, or else the model's own.
  std::string base_model;
  std::string checksum;
};

/// These two build the model, which must have no adapters yet, and are in peft.cpp. It is bad input unless
/// the folder's config and tensors fit the model and each other.
AdapterSummary inspect_adapter(const std::filesystem::path& folder, const ModelConfig& model);
bool select_the_same_layers(const ModelConfig& model, const LoraTargets& a, const LoraTargets& b);

}  // namespace braid::models
