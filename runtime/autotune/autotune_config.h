// The settings of runtime/autotune/.
#pragma once

#include "config/schema/parallel_table.h"
#include "kernels/device.h"
#include "parallel/nn/model.h"
#include "runtime/autotune/profile_store.h"

namespace braid::runtime {

/// The part of a job that choosing and switching plans depends on.
struct AutotuneConfig {
  parallel::PlanConstraints constraints;
  std::vector<config::Switch> switches;  ///< In order of their steps.
  int64_t batch = 1;
  int optimizer_moments = 0;
  std::string profile_subject;                           ///< For `StoredProfile::subject`.
  std::optional<std::filesystem::path> profile_cache;    ///< A folder.
  std::optional<std::filesystem::path> earlier_profile;  ///< Where a run that resumes has left its own.
  bool wants_snapshot = false;                           ///< Checkpoints are saved in the background.
  bool is_recovery = false;  ///< The job is restarting after a failure or a change of nodes.
};

}  // namespace braid::runtime
