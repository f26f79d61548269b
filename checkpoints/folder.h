#pragma once

#include <optional>

#include "checkpoints/manifest.h"
#include "support/error.h"

namespace braid {

/// A job's checkpoints, on storage that all its ranks share. Every call is collective, and an error on any
/// rank is thrown on all.
///
/// A checkpoint is written under a temporary name and renamed once all of it is durable. So a folder
/// called `step-N` is always complete, whenever the job was killed.
class CheckpointFolder {
 public:
  CheckpointFolder(std::filesystem::path path, int64_t keep, Communicator& world);

  std::filesystem::path path_of(int64_t step) const;

  /// The manifest of the newest checkpoint, if there is any.
  std::optional<Manifest> newest();

  /// Reads this rank's part of a checkpoint, whatever plan wrote it.
  TrainState load(const Manifest& manifest, const Layout& layout, at::Device device = at::kCPU);

  /// `manifest` gives the precision, the job and the fields. Returns the bytes written by all ranks.
  int64_t save(Manifest manifest, const TrainState& state, const Layout& layout);

  /// Deletes all but the newest `keep` checkpoints.
  void prune();

  /// Renames a checkpoint so that no resume takes it, and returns where it now is.
  std::filesystem::path set_aside(int64_t step);

 private:
  std::vector<int64_t> saved_steps() const;
  void commit(const std::filesystem::path& partial, const Manifest& manifest) const;
  Error unusable(int64_t step, const Error& cause) const;

  std::filesystem::path path_;
  int64_t keep_;
  Communicator& world_;
};

}  // namespace braid
