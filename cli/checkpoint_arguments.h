// The part of the command line that is about checkpoints. It is all here, as CLI11 is slow to compile twice.
#pragma once

#include <CLI/CLI.hpp>

#include "checkpoints/storage/storage.h"
#include "cli/checkpoint.h"
#include "cli/saved_model/commands.h"
#include "config/job.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {

inline CLI::Option* add_step(CLI::App& command, const char* flag, std::optional<int64_t>& step,
                             const char* help) {
  return command.add_option(flag, step, help)->type_name("STEP")->transform([](const std::string& text) {
    // CLI11 would read the leading zeros of a folder's name as octal.
    const auto number = text.starts_with("step-") ? step_named(text) : parse_integer(text);
    if (number.value_or(0) < 1) {
      throw CLI::ValidationError(text + " is not a step, such as 200");
    }
    return std::to_string(number.value_or(0));
  });
}

inline CLI::Option* add_run(CLI::App& command, std::optional<std::string>& run) {
  return command.add_option("--run", run, "Which run, if the folder holds checkpoints of several")
      ->type_name("ID");
}

inline void add_model_choice(CLI::App& command, ModelChoice& choice) {
  command.add_option("dir", choice.checkpoints, "A folder of checkpoints, or one of them")
      ->required()
      ->type_name("DIR");
  add_run(command, choice.run);
  add_step(command, "--step", choice.step, "Take this step instead of the newest");
  command
      .add_option("--tokenizer", choice.tokenizer,
                  "The tokenizer, if the checkpoint has none, or one that adds tokens")
      ->type_name("PATH");
  command
      .add_option("--chat-template", choice.chat_template,
                  "A Jinja file, \"chatml\", or the number of a corpus of the job's mix")
      ->type_name("TEMPLATE");
}

struct SampleArguments {
  ModelChoice model;
  SampleOptions options;

  void add_to(CLI::App& command) {
    add_model_choice(command, model);
    command.add_option("--prompt", options.prompt, "The text to continue, to answer, or whose masks to fill");
    command.add_flag("--chat", options.is_chat, "Put the prompt in the chat template, as the user's message");
    command.add_option("--tokens", options.tokens, "The most to write")
        ->check(CLI::Range(1, 1 << 20))
        ->capture_default_str();
    command.add_option("--temperature", options.temperature, "0 always takes the likeliest token")
        ->check(CLI::Range(0.0, 100.0))
        ->capture_default_str();
    command.add_option("--top-k", options.top_k, "Choose among so many of the likeliest; 0 for all")
        ->check(CLI::Range(0, 1 << 24))
        ->capture_default_str();
    command.add_option("--seed", options.seed, "Keys the choices")->capture_default_str();
  }
};

struct ExportArguments {
  ModelChoice model;
  ExportOptions options;

  void add_to(CLI::App& command) {
    add_model_choice(command, model);
    command.add_option("out", options.folder, "The folder to make")->required()->type_name("OUT");
    const auto set_precision = [this](const std::string& name) {
      options.precision = *std::ranges::find(all_precisions, name, name_of);
    };
    command.add_option_function<std::string>("--precision", set_precision, "Of the weights (default: fp32)")
        ->check(CLI::IsMember({"fp64", "fp32", "bf16", "fp16"}));
    const auto set_size = [this](const std::string& text) {
      options.shard_bytes = parse_bytes(text).value_or(0);
      if (options.shard_bytes < 1) {
        throw CLI::ValidationError("--shard-size", text + " is not a size, such as 5GB");
      }
    };
    command.add_option_function<std::string>("--shard-size", set_size, "The most in one file (default: 5GB)")
        ->type_name("SIZE");
  }
};

inline void add_start_flags(CLI::App& command, StartOptions& options) {
  CLI::Option* restart = command.add_flag("--restart", options.restarts,
                                          "Train from step 0, and set the job's checkpoints aside");
  CLI::Option* step =
      add_step(command, "--resume-from", options.step, "Resume from this step, and set later ones aside");
  CLI::Option* changes =
      command.add_option("--allow-change", options.allowed_changes, "Resume although these have changed")
          ->check(CLI::IsMember({"data", "seed", "batch"}))
          ->delimiter(',')
          ->allow_extra_args(false);
  add_run(command, options.run);
  restart->excludes(step, changes);
}

struct CheckpointArguments {
  CheckpointPath where;
  std::filesystem::path target;
  bool as_json = false;
  CLI::App* list = nullptr;
  CLI::App* verify = nullptr;
  CLI::App* export_command = nullptr;
  ExportArguments exporting;

  void add_to(CLI::App& command) {
    list = command.add_subcommand("list", "Show the checkpoints in a folder");
    verify = command.add_subcommand("verify", "Check every file against its checksum");
    CLI::App* collect =
        command.add_subcommand("collect", "Gather the newest checkpoint into one folder, on the first node");
    for (CLI::App* each : {list, verify, collect}) {
      add_run(*each, where.run);
      each->add_option("dir", where.folder, "A folder of checkpoints, or one of them")
          ->required()
          ->type_name("DIR");
    }
    list->add_flag("--json", as_json, "Print JSON");
    collect->add_option("out", target, "The folder to put it in")->required()->type_name("OUT");
    export_command = command.add_subcommand("export", "Write a checkpoint's model as a Hugging Face folder");
    exporting.add_to(*export_command);
    list->footer("Example: braid checkpoint list runs/job/checkpoints");
    verify->footer("Example: braid checkpoint verify runs/job/checkpoints");
    collect->footer("Example: braid launch --hostfile hosts checkpoint collect runs/job/checkpoints whole");
    export_command->footer("Example: braid checkpoint export runs/job/checkpoints my-model");
    command.require_subcommand(1);
  }

  void run(Communicator& world) const {
    if (list->parsed()) {
      return list_checkpoints(where, as_json, world);
    }
    if (verify->parsed()) {
      return verify_checkpoints(where, world);
    }
    if (export_command->parsed()) {
      return export_model(exporting.model, exporting.options, world);
    }
    collect_checkpoint(where, target, world);
  }
};

}  // namespace braid
