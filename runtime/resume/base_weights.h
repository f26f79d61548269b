// The weights that a run starts from, which `model.weights` or `model.from` names.
#pragma once

#include "checkpoints/storage/search.h"
#include "config/schema/job.h"
#include "models/hugging_face/weights.h"

namespace braid::runtime {

/// The checkpoint that `model.weights` names. Collective.
struct SourceCheckpoint {
  SourceCheckpoint(const std::filesystem::path& path, const std::vector<std::string>& nodes,
                   parallel::Communicator& world);

  std::string identity() const { return found.manifest.id; }
  std::filesystem::path folder() const { return found.folder_in(location.storage); }

  checkpoints::Location location;
  checkpoints::CheckpointInfo found;
};

/// A checksum of all the weights, which the ranks read between them. Collective.
std::string identity_of(const models::HuggingFaceWeights& weights, const ModelSpec& spec,
                        parallel::Communicator& world);
/// The same for the copy that `readers` share. Other ranks may name other readers, and one that is not among
/// its own needs no weights.
std::string identity_of(const models::HuggingFaceWeights* weights, const ModelSpec& spec,
                        const std::vector<int>& readers, parallel::Communicator& world);

/// The identity of the weights that the run of `saved` started from, as far as it can be told. It is bad
/// input if the job now names others, as they would not be used. `path` is for messages. Collective.
std::string require_same_base(const config::Job& job, const checkpoints::Manifest& saved,
                              const std::filesystem::path& path, const ModelSpec& spec,
                              const std::vector<std::string>& nodes, parallel::Communicator& world);

}  // namespace braid::runtime
