// The part of the command line that is about checkpoints. It is all here, as CLI11 is slow to compile twice.
#pragma once

#include <CLI/CLI.hpp>

#include "checkpoints/storage.h"
#include "runtime/checkpointing/commands.h"
#include "runtime/config/job.h"
#include "support/text.h"

namespace braid {

inline void add_start_flags(CLI::App& command, StartOptions& options) {
  CLI::Option* restart =
      command.add_flag("--restart", options.restarts, "Train from step 0, and set any checkpoints aside");
  CLI::Option* step =
      command.add_option("--resume-from", options.step, "Resume from this step, and set later ones aside")
          ->type_name("STEP")
          ->transform([](const std::string& text) {
            // CLI11 would read the leading zeros of a folder's name as octal.
            const auto number = text.starts_with("step-") ? step_named(text) : parse_integer(text);
            if (number.value_or(0) < 1) throw CLI::ValidationError(text + " is not a step, such as 200");
            return std::to_string(number.value_or(0));
          });
  CLI::Option* changes =
      command.add_option("--allow-change", options.allowed_changes, "Resume although these have changed")
          ->check(CLI::IsMember({"data", "seed", "batch"}))
          ->delimiter(',')
          ->allow_extra_args(false);
  restart->excludes(step, changes);
}

struct CheckpointArguments {
  std::filesystem::path folder;
  std::filesystem::path target;
  bool as_json = false;
  CLI::App* list = nullptr;
  CLI::App* verify = nullptr;

  void add_to(CLI::App& command) {
    list = command.add_subcommand("list", "Show the checkpoints in a folder");
    verify = command.add_subcommand("verify", "Check every file against its checksum");
    CLI::App* collect =
        command.add_subcommand("collect", "Gather the newest checkpoint into one folder, on the first node");
    for (CLI::App* each : {list, verify, collect}) {
      each->add_option("dir", folder, "A folder of checkpoints, or one of them")
          ->required()
          ->type_name("DIR");
    }
    list->add_flag("--json", as_json, "Print JSON");
    collect->add_option("out", target, "The folder to put it in")->required()->type_name("OUT");
    command.require_subcommand(1);
  }

  void run(Communicator& world) const {
    if (list->parsed()) return list_checkpoints(folder, as_json, world);
    if (verify->parsed()) return verify_checkpoints(folder, world);
    collect_checkpoint(folder, target, world);
  }
};

}  // namespace braid
