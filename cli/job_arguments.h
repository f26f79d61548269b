// The words of a command line that name a job.
#pragma once

#include <CLI/CLI.hpp>

#include "config/deepspeed/translate.h"
#include "config/toml.h"
#include "parallel/comm/agreement.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/terminal.h"

namespace braid {

struct JobArguments {
  std::string file;
  std::vector<std::string> assignments;
  std::optional<std::filesystem::path> config;
  std::string config_by_other_name;

  void add_to(CLI::App& command) {
    command.add_option("job", file, "The job file")->required()->type_name("JOB.toml");
    command.add_option("--set", assignments, "Override a key of the job file; may be repeated")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    command.add_option("--deepspeed-config", config, "A DeepSpeed config, which overrides the job file")
        ->type_name("FILE");
    // DeepSpeed's own scripts have a bare --deepspeed, and Hugging Face's give it the config.
    command.add_option("--deepspeed", config_by_other_name)->expected(0, 1)->group("");
    command.add_option("--local-rank")->group("");
  }

  std::optional<std::filesystem::path> config_file() const {
    if (config_by_other_name.empty()) {
      return config;
    }
    if (config) {
      throw bad_input("--deepspeed and --deepspeed_config each name a config; give one");
    }
    return config_by_other_name;
  }

  /// The job file's, and the config's if there is one.
  std::vector<std::string> read_texts() const {
    std::vector<std::string> texts{read_text_file(file)};
    if (const auto path = config_file()) {
      texts.push_back(read_text_file(*path));
    }
    return texts;
  }

  deepspeed::JobSources sources(const std::vector<std::string>& texts) const {
    return {file, texts.front(), config_file(), texts.back(), assignments};
  }

  Job read(JobUse use) const { return deepspeed::job_of(sources(read_texts()), use); }

  Job read(Communicator& world) const {
    Job job;
    together(world, [&] { job = read(JobUse::train); });
    return job;
  }

  /// For the commands that do not resume.
  Job read_fitted(Communicator& world) const {
    Job job = read(world);
    together(world, [&] { job.fit_to({world.size(), world.size(), /*may_change=*/true}); });
    if (world.rank() != 0) {
      return job;
    }
    for (const std::string& warning : job.warnings) {
      tell_user("warning: " + warning);
    }
    for (const std::string& note : job.notes) {
      tell_user(note);
    }
    return job;
  }

  /// The one job file that says the same, for a first start on so many ranks.
  std::string equivalent_text(int ranks) const {
    const deepspeed::Translation translation = deepspeed::translate(sources(read_texts()), {ranks, ranks});
    job_from(translation.settings, file);
    std::string text = fmt::format("# Paths are relative to the folder of {:?}.\n", file);
    for (const std::string& warning : translation.warnings) {
      text += fmt::format("# Warning: {}\n", warning);
    }
    for (const std::string& note : translation.notes) {
      text += fmt::format("# Note: {}.\n", note);
    }
    return text + toml_text(translation.settings);
  }
};

}  // namespace braid
