// The words of a command line that name a job.
#pragma once

#include <CLI/CLI.hpp>

#include "config/job_file.h"
#include "parallel/comm/agreement.h"

namespace braid::cli {

struct JobArguments {
  void add_to(CLI::App& command);

  std::optional<std::filesystem::path> config_file() const;
  /// The job file's, and the DeepSpeed config's if there is one.
  std::vector<std::string> read_texts() const;
  config::deepspeed::JobSources sources(const std::vector<std::string>& texts) const;

  config::JobFile read(config::JobUse use) const;
  /// Collective.
  config::JobFile read(parallel::Communicator& world) const;
  /// For the commands that do not resume. It prints the job's notes and warnings. Collective.
  config::Job read_resolved(parallel::Communicator& world) const;

  /// The one job file that says the same, for a first start on that many ranks.
  std::string equivalent_text(int ranks) const;

  std::string file;
  std::vector<std::string> assignments;
  std::optional<std::filesystem::path> config;
  std::string config_by_other_name;
};

}  // namespace braid::cli
