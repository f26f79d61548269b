// Builds a Braid job from a job file and a DeepSpeed config. Nothing outside this folder knows DeepSpeed's
// keys.
#pragma once

#include "config/schema/job.h"

namespace braid::config::deepspeed {

/// In rising precedence.
struct JobSources {
  std::filesystem::path job_file;
  std::string job_text;
  std::optional<std::filesystem::path> config_file;
  std::string config_text;
  std::vector<std::string> assignments;
};

struct Translation {
  Settings settings;  ///< Those of the equivalent job file.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

Translation translate(const JobSources& sources, const StartupInfo& startup_info);

}  // namespace braid::config::deepspeed
