// Opens a trained model from a checkpoint, for exporting and sampling.
#pragma once

#include "checkpoints/storage/search.h"
#include "cli/saved_model/commands.h"
#include "models/config.h"
#include "models/hugging_face/model_files.h"
#include "parallel/nn/model.h"
#include "runtime/resume/saved_weights.h"

namespace braid::cli {

/// A checkpoint's model, without its job file. Any LoRA adapters are merged into the weights, so `config`,
/// `model` and `read` give a plain model.
class SavedModel {
 public:
  /// Collective. It sees the folders of all the nodes that it was launched on.
  SavedModel(const ModelChoice& choice, parallel::Communicator& world);

  const models::ModelConfig& config() const { return config_; }
  /// In fp32, or in fp64 if it was trained in fp64.
  const Model& model() const { return *model_; }
  /// As it was trained, with its adapters, whose parameters follow the plain model's.
  const models::ModelConfig& trained_config() const { return trained_config_; }
  const ModelSpec& trained_spec() const { return trained_model_->spec(); }
  /// The folder that holds all of the base model's weights that an adapter lacks, if there is one.
  const checkpoints::FrozenSource* base_folder() const;
  int64_t step() const { return found_.manifest.progress.step; }
  /// Where the user says that the base model is now.
  const std::optional<std::filesystem::path>& given_base() const { return choice_.base; }
  /// One of the job's keys.
  std::optional<std::string> setting(const std::string& key) const;

  /// Makes what this process writes there no more readable than the checkpoint. Collective.
  void protect(const std::filesystem::path& destination) const {
    checkpoints::inherit_privacy(found_, location_.storage, destination);
  }

  /// With the configs of the model that the job started from.
  const models::ModelFiles& files() const { return files_; }
  /// Null if the job had no text. It is bad input if the checkpoint has none and the job's has gone or
  /// changed, or if the one that is chosen is not the model's.
  std::shared_ptr<const data::Tokenizer> tokenizer() const;
  /// The template's source. It is bad input if the job had several, and none is chosen.
  std::optional<std::string> chat_template(const data::Tokenizer& tokenizer) const;
  /// The `configured` end tokens, followed by any others that the model was trained to stop with.
  std::vector<int64_t> stop_tokens(std::vector<int64_t> configured,
                                   const std::shared_ptr<const data::Tokenizer>& tokenizer) const;
  /// The date that chat templates were given in training.
  std::string date() const;

  /// Collective. Rank 0 gets these parameters in full, and no rank holds any others. They may be
  /// adapters' too.
  std::vector<at::Tensor> read(const std::vector<int>& parameters) const;

 private:
  bool has_format(const std::function<bool(data::DataFormat)>& test) const;
  std::shared_ptr<const data::Tokenizer> own_tokenizer() const;

  ModelChoice choice_;
  checkpoints::Location location_;
  checkpoints::CheckpointInfo found_;
  models::ModelFiles files_;
  models::ModelConfig config_;
  std::unique_ptr<Model> model_;
  models::ModelConfig trained_config_;
  std::unique_ptr<Model> trained_model_;
  std::unique_ptr<runtime::SavedWeights> weights_;
};

}  // namespace braid::cli
