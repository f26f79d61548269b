#include "cli/job_arguments.h"

#include "config/toml/toml.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/terminal.h"

namespace braid::cli {

void JobArguments::add_to(CLI::App& command) {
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

std::optional<std::filesystem::path> JobArguments::config_file() const {
  if (config_by_other_name.empty()) {
    return config;
  }
  if (config) {
    throw bad_input("--deepspeed and --deepspeed_config each name a config; give one");
  }
  return config_by_other_name;
}

std::vector<std::string> JobArguments::read_texts() const {
  std::vector<std::string> texts{read_text_file(file)};
  if (const auto path = config_file()) {
    texts.push_back(read_text_file(*path));
  }
  return texts;
}

config::deepspeed::JobSources JobArguments::sources(const std::vector<std::string>& texts) const {
  return {file, texts.front(), config_file(), texts.back(), assignments};
}

config::JobFile JobArguments::read(config::JobUse use) const {
  return config::JobFile(sources(read_texts()), use);
}

config::JobFile JobArguments::read(parallel::Communicator& world) const {
  config::JobFile job_file{config::Job()};
  with_synced_errors(world, [&] { job_file = read(config::JobUse::train); });
  return job_file;
}

config::Job JobArguments::read_resolved(parallel::Communicator& world) const {
  const config::JobFile job_file = read(world);
  config::ResolvedJob resolved;
  with_synced_errors(world, [&] {
    resolved = job_file.resolve({.ranks = world.size(), .first_ranks = world.size(), .may_change = true});
  });
  if (world.rank() == 0) {
    for (const std::string& warning : resolved.warnings) {
      tell_user("warning: " + warning);
    }
    for (const std::string& note : resolved.notes) {
      tell_user(note);
    }
  }
  return resolved.job;
}

std::string JobArguments::equivalent_text(int ranks) const {
  const config::deepspeed::Translation translation =
      config::deepspeed::translate(sources(read_texts()), {ranks, ranks});
  config::job_from(translation.settings, file);
  std::string text = fmt::format("# Paths are relative to the folder of {:?}.\n", file);
  for (const std::string& warning : translation.warnings) {
    text += fmt::format("# Warning: {}\n", warning);
  }
  for (const std::string& note : translation.notes) {
    text += fmt::format("# Note: {}.\n", note);
  }
  return text + config::toml_text(translation.settings);
}

}  // namespace braid::cli
