#pragma once

#include "models/hugging_face/weights.h"
#include "runtime/checkpointing/vault.h"

namespace braid {

/// Where a run's first state comes from: the job's own checkpoint, another job's weights, a Hugging Face
/// folder, or the seed. No checkpoint is touched until `state`, so a job that is refused changes nothing.
class Origin {
 public:
  /// Collective. `vault` is null if the job keeps no checkpoints. It is bad input if there are or were some,
  /// and none can be used. All the arguments must outlive it.
  Origin(const Job& job, Vault* vault, const std::vector<std::string>& nodes, Communicator& world,
         Reporter& reporter);

  /// Of the checkpoint that is resumed, or null.
  const Manifest* saved() const { return search_.found ? &search_.found->manifest : nullptr; }

  /// Checks that the job, as `now` describes it, may start from here, and says how far it has then come.
  const Progress& admit(const Manifest& now, const ModelSpec& spec);
  /// Of the Hugging Face weights that `admit` has opened, if any.
  std::string pretrained_fingerprint() const { return pretrained_fingerprint_; }

  /// Collective.
  TrainState state(const Layout& layout, at::Device device);

 private:
  void find_checkpoint(const std::vector<std::string>& nodes);
  std::optional<int64_t> last_step_in_metrics(const std::vector<std::string>& nodes) const;
  std::string nothing_to_resume(std::optional<int64_t> reported) const;

  const Job& job_;
  Vault* vault_;
  Communicator& world_;
  Reporter& reporter_;
  Search search_;
  std::optional<Location> donor_;
  Found weights_;
  std::optional<HuggingFaceWeights> pretrained_;
  std::string pretrained_fingerprint_;
  Progress progress_;
  std::vector<std::string> differences_;
  std::string warning_;
  double search_seconds_ = 0;
};

}  // namespace braid
