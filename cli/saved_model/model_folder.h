// Opens a Hugging Face model or a PEFT adapter, for sampling.
#pragma once

#include "cli/saved_model/commands.h"
#include "data/tokenizers/tokenizer.h"
#include "models/config.h"
#include "models/hugging_face/hub/hub.h"
#include "parallel/train_state.h"

namespace braid::cli {

/// Whether `choice` is for a `ModelFolder` rather than for checkpoints. Collective. A name is the Hub's only
/// if no node has a folder of that name.
bool is_model_folder(const ModelChoice& choice, parallel::Communicator& world);

/// A Hugging Face model, in a folder or on the Hub, with perhaps an adapter on it. Of the tokenizer and the
/// stop tokens, an adapter's own count too.
class ModelFolder {
 public:
  /// Reads the configs. The flags that only checkpoints take are bad input.
  explicit ModelFolder(const ModelChoice& choice);

  /// It is completed, and has the adapter's `lora`.
  const models::ModelConfig& config() const { return config_; }
  bool has_adapter() const { return adapter_.has_value(); }

  std::shared_ptr<const data::Tokenizer> tokenizer() const;
  /// The template's source.
  std::optional<std::string> chat_template(const data::Tokenizer& tokenizer) const;
  /// Every `eos_token_id` of the configs, or the tokenizer's end if they have none.
  std::vector<int64_t> stop_tokens(const data::Tokenizer& tokenizer) const;

  /// Each bucket of a model of that config, in full. It holds no second copy of any weight.
  parallel::Shards load(const ModelSpec& spec) const;

 private:
  // A folder, which for a Hub model lacks the weights until they are needed.
  struct Place {
    std::string name;  // As it was given.
    std::filesystem::path folder;
    std::optional<models::HubModel> hub_model;
  };

  static Place find(const std::string& name, const std::string& subject);
  Place find_base(const std::filesystem::path& adapter) const;
  std::vector<std::filesystem::path> folders() const;

  ModelChoice choice_;
  Place base_;
  std::optional<std::filesystem::path> adapter_;
  models::ModelConfig config_;
};

}  // namespace braid::cli
