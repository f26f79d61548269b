#pragma once

#include "checkpoints/search.h"
#include "models/config.h"
#include "parallel/model.h"
#include "runtime/trained/commands.h"
#include "text/tokenizer.h"

namespace braid {

/// A checkpoint's model, without its job file.
class SavedModel {
 public:
  /// Collective. It sees the folders of all the nodes that it was launched on.
  SavedModel(const ModelChoice& choice, Communicator& world);

  const ModelConfig& config() const { return config_; }
  /// In fp32, or in fp64 if it was trained so.
  const Model& model() const { return *model_; }
  int64_t step() const { return found_.manifest.progress.step; }
  /// One of the job's keys.
  std::optional<std::string> setting(const std::string& key) const;

  /// Makes what this process writes there no more readable than the checkpoint. Collective.
  void protect(const std::filesystem::path& destination) const {
    inherit_privacy(found_, location_.storage, destination);
  }

  /// Null if the job had no text. It is bad input if the job's has gone or changed.
  std::shared_ptr<const Tokenizer> tokenizer() const;

  /// Collective. Rank 0 gets these parameters whole, and no rank holds any others.
  std::vector<at::Tensor> read(const std::vector<int>& parameters) const;

 private:
  ModelChoice choice_;
  Location location_;
  Found found_;
  ModelConfig config_;
  std::unique_ptr<Model> model_;
};

}  // namespace braid
