#pragma once

#include "config/deepspeed/translate.h"

namespace braid::config {

/// A job for known ranks, and what the user should be told about how it was read.
struct ResolvedJob {
  Job job;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

/// A job as the user gave it: the job file, any DeepSpeed config, and `--set`. A DeepSpeed config's batch
/// sizes depend on the number of ranks, so the final job is known only once those have met.
class JobFile {
 public:
  explicit JobFile(deepspeed::JobSources sources, JobUse use = JobUse::train);
  /// For a job that was built in code.
  JobFile(Job job) : provisional_(std::move(job)) {}

  /// Final in all but its batch sizes, which are those of one rank.
  const Job& provisional() const { return provisional_; }
  ResolvedJob resolve(const StartupInfo& startup) const;

 private:
  deepspeed::JobSources sources_;
  Job provisional_;
};

}  // namespace braid::config
