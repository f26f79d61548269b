// Checkpoint retention: which checkpoints are pruned (deleted) after a save, under checkpoint.keep,
// checkpoint.keep_every and checkpoint.keep_best. retention.cpp also holds `Store::prune`, which deletes
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

namespace braid::checkpoints {

/// A checkpoint whose folder has a file of this name is never pruned.
inline constexpr const char* keep_mark = "keep";

/// A checkpoint is kept if any of these asks for it.
struct RetentionPolicy {
  int64_t count = 1;               ///< checkpoint.keep: the number of newest checkpoints.
  int64_t every = 0;               ///< checkpoint.keep_every: the multiples of this step, unless it is 0.
  std::set<int64_t> spared_steps;  ///< checkpoint.keep_best: the steps with the lowest validation loss.
  /// The last step whose loss was near the run's lowest. The newest checkpoint up to it is kept, in case the
  /// loss is diverging.
  std::optional<int64_t> last_good_step;
};

/// Those of the sorted `steps` that the policy does not keep. `newest` is the last checkpoint that is known
/// to be complete, and only earlier ones are returned. It does not look for the `keep_mark`.
std::vector<int64_t> steps_to_prune(std::vector<int64_t> steps, int64_t newest,
                                    const RetentionPolicy& policy);

}  // namespace braid::checkpoints
