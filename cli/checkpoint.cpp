// braid checkpoint list, verify, collect and export. Each sees the folders of all the nodes that it is
// launched on.
#include <fmt/chrono.h>

#include <nlohmann/json.hpp>

#include "checkpoints/storage/collect.h"
#include "checkpoints/storage/search.h"
#include "checkpoints/storage/store.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "parallel/comm/agreement.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

struct CheckpointPath {
  std::filesystem::path folder;    // Of checkpoints, or one of them.
  std::optional<std::string> run;  // To leave out the others.
};

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

checkpoints::Location locate(const CheckpointPath& path, parallel::Communicator& world) {
  return {path.folder, path.run, gather_text(world, node_name()), world};
}

// A job that is running may prune a checkpoint while it is looked at. That one is left out.
void for_each_checkpoint(const checkpoints::Location& location, checkpoints::VerifyLevel verify_level,
                         const std::function<void(const checkpoints::CheckpointInfo&)>& visit) {
  for (const std::string& name : location.names()) {
    for (const checkpoints::CheckpointInfo& found :
         checkpoints::inspect(location.storage, name, verify_level)) {
      if (found.is_intact() || std::ranges::count(location.names(), name) > 0) {
        visit(found);
      }
    }
  }
}

std::string run_name_in(const checkpoints::Location& location) {
  return location.runs.empty() ? "" : location.runs.front().name;
}

std::string run_heading(const checkpoints::Location& location) {
  return location.runs.empty() ? "Of an unknown run:\n" : fmt::format("Run {}:\n", run_name_in(location));
}

// Where another run has the step's plain name on some node, that name would lead to the wrong checkpoint.
std::string folder_name_of(const checkpoints::CheckpointInfo& found) {
  std::string name = found.name;
  for (const std::string& entry : found.entries) {
    if (!entry.starts_with(checkpoints::ready_prefix) && entry.size() > name.size()) {
      name = entry;
    }
  }
  return name;
}

std::string state_of(const checkpoints::CheckpointInfo& found) {
  if (found.newer_format) {
    return "newer format";
  }
  return found.is_intact() ? "complete" : found.faults.empty() ? "incomplete" : "damaged";
}

std::string row_of(const checkpoints::CheckpointInfo& found) {
  const std::string remarks =
      fmt::format("{}{}{}{}", found.is_kept_permanently ? ", kept for good" : "",
                  found.is_intact() && !found.faults.empty() ? ", with a damaged copy" : "",
                  found.may_be_elsewhere() ? " on these nodes" : "",
                  found.validation ? fmt::format(", validation loss {:.4f}", found.validation->loss) : "");
  if (!found.has_manifest()) {
    return fmt::format("{:<14} {:56}{}{}\n", folder_name_of(found), "", state_of(found), remarks);
  }
  const checkpoints::Manifest& manifest = found.manifest;
  const auto present = std::ssize(found.holders) - std::ranges::count(found.holders, std::vector<int>());
  return fmt::format("{:<14} {:%F %T} {:>12}{:>14}{:>8}  {}{}\n", folder_name_of(found),
                     fmt::gmtime(manifest.time), format_bytes(manifest.bytes()),
                     fmt::format("{} of {}", present, manifest.shards.size()), found.copies(),
                     state_of(found), remarks);
}

Json json_of(const checkpoints::CheckpointInfo& found, const checkpoints::Location& location) {
  Json entry{{"name", folder_name_of(found)},
             {"state", state_of(found)},
             {"copies", found.copies()},
             {"kept_for_good", found.is_kept_permanently},
             {"problems", checkpoints::describe_problems(found, location.storage)}};
  if (!location.runs.empty()) {
    entry["run"] = run_name_in(location);
  }
  if (found.validation) {
    entry["validation_loss"] = found.validation->loss;
  }
  if (const checkpoints::Manifest& manifest = found.manifest; found.has_manifest()) {
    entry.update({{"step", manifest.progress.step},
                  {"time", manifest.time},
                  {"bytes", manifest.bytes()},
                  {"shards", manifest.shards.size()}});
  }
  return entry;
}

// A job's output folder is easily taken for that of its checkpoints.
std::string no_checkpoint_in(const fs::path& path) {
  const fs::path below = path / "checkpoints";
  return fmt::format("no checkpoint in {}{}", path.string(),
                     is_absent(below) ? "" : "; try " + below.string());
}

void list_checkpoints(const CheckpointPath& where, bool as_json, parallel::Communicator& world) {
  const fs::path& path = where.folder;
  const checkpoints::Location location = locate(where, world);
  std::string rows;
  Json entries = Json::array();
  for (const checkpoints::Location& one : location.by_run()) {
    std::string heading = location.runs.size() > 1 ? run_heading(one) : "";
    for_each_checkpoint(one, checkpoints::VerifyLevel::sizes, [&](const checkpoints::CheckpointInfo& found) {
      rows += std::exchange(heading, "") + row_of(found);
      entries.push_back(json_of(found, one));
    });
  }
  const std::vector<std::string> aside =
      location.name ? std::vector<std::string>() : location.storage.names(checkpoints::aside_prefix);
  if (world.rank() != 0) {
    return;
  }
  if (as_json) {
    return print(Json{{"checkpoints", entries}, {"set_aside", aside}}.dump(2, ' ', false,
                                                                           Json::error_handler_t::replace) +
                 "\n");
  }
  print(rows.empty() ? fmt::format("There is {}\n", no_checkpoint_in(path))
                     : fmt::format("{:<15}{:<19} {:>12}{:>14}{:>8}  state\n{}", "checkpoint", "saved (UTC)",
                                   "size", "shards", "copies", rows));
  for (const std::string& name : aside) {
    print(fmt::format("{} is set aside, and stays until you delete it\n", name));
  }
}

void verify_checkpoints(const CheckpointPath& where, parallel::Communicator& world) {
  const fs::path& path = where.folder;
  const checkpoints::Location location = locate(where, world);
  std::string heading;
  int seen = 0;
  int faulty = 0;
  bool is_elsewhere = false;
  const auto report = [&](const checkpoints::CheckpointInfo& found) {
    const std::vector<std::string> troubles = checkpoints::describe_problems(found, location.storage);
    ++seen;
    faulty += troubles.empty() ? 0 : 1;
    is_elsewhere = is_elsewhere || found.may_be_elsewhere();
    if (world.rank() != 0) {
      return;
    }
    print(fmt::format(
        "{}{}: {}\n", std::exchange(heading, ""), folder_name_of(found),
        !found.is_intact() ? state_of(found)
        : troubles.empty()
            ? fmt::format("ok ({}, {} of each)", counted(std::ssize(found.holders), "shard"),
                          found.copies() == 1 ? "1 copy" : fmt::format("{} copies", found.copies()))
            : "usable, but a copy is damaged"));
    for (const std::string& line : troubles) {
      print("  " + line + "\n");
    }
  };
  for (const checkpoints::Location& one : location.by_run()) {
    if (location.runs.size() > 1) {
      heading = run_heading(one);
    }
    for_each_checkpoint(one, checkpoints::VerifyLevel::every_byte, report);
  }
  if (seen == 0) {
    throw AgreedError(ExitStatus::bad_input, "there is " + no_checkpoint_in(path));
  }
  if (faulty == 0) {
    return;
  }
  throw AgreedError(
      ExitStatus::failed,
      fmt::format(
          "{} of {} in {} failed the check{}", faulty, counted(seen, "checkpoint"), path.string(),
          is_elsewhere ? ". The storage is node-local, so launch this on all of the job's nodes" : ""));
}

void collect_checkpoint(const CheckpointPath& where, const fs::path& target, parallel::Communicator& world) {
  const checkpoints::Location location = locate(where, world);
  const checkpoints::CheckpointInfo found = checkpoints::require_intact(location);
  collect(found, location.storage, target);
  if (world.rank() != 0) {
    return;
  }
  print(fmt::format("Collected {} in {} on {}\n", format_bytes(found.manifest.bytes()),
                    (target / checkpoints::step_name(found.manifest.progress.step)).string(), node_name()));
}

struct ExportArguments {
  ModelChoice model;
  ExportOptions options;

  void add_to(CLI::App& command) {
    add_model_choice(command, model);
    command.add_option("out", options.folder, "The folder to make")
        ->check(path_or_bucket())
        ->required()
        ->type_name("OUT");
    command.add_flag("--adapter", options.is_adapter,
                     "Write only the LoRA adapter, in PEFT's format, instead of merged weights");
    const auto set_precision = [this](const std::string& name) {
      options.precision = *std::ranges::find(all_precisions, name, name_of);
    };
    command
        .add_option_function<std::string>("--precision", set_precision,
                                          "The data type of the exported weights (default: fp32, or fp64 for "
                                          "an imported model that was trained in it)")
        ->check(CLI::IsMember({"fp64", "fp32", "bf16", "fp16"}));
    const auto set_size = [this](const std::string& text) {
      options.shard_bytes = parse_bytes(text).value_or(0);
      if (options.shard_bytes < 1) {
        throw CLI::ValidationError("--shard-size", text + " is not a size, such as 5GB");
      }
    };
    command
        .add_option_function<std::string>("--shard-size", set_size,
                                          "The largest size of a weights file (default: 5GB)")
        ->type_name("SIZE");
  }
};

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
          ->check(path_or_bucket())
          ->required()
          ->type_name("DIR");
    }
    list->add_flag("--json", as_json, "Print JSON");
    collect->add_option("out", target, "The folder to put it in")
        ->check(path_or_bucket())
        ->required()
        ->type_name("OUT");
    export_command = command.add_subcommand("export", "Write a checkpoint's model as a Hugging Face folder");
    exporting.add_to(*export_command);
    list->footer("Example: braid checkpoint list runs/job/checkpoints");
    verify->footer("Example: braid checkpoint verify runs/job/checkpoints");
    collect->footer("Example: braid launch --hostfile hosts checkpoint collect runs/job/checkpoints whole");
    export_command->footer("Example: braid checkpoint export runs/job/checkpoints my-model");
    command.require_subcommand(1);
  }

  void run(parallel::Communicator& world) const {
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

}  // namespace

Command checkpoint_command(CLI::App& command) {
  const auto flags = std::make_shared<CheckpointArguments>();
  flags->add_to(command);
  command.footer(
      "For node-local storage, launch it on all the nodes. Example: braid checkpoint list "
      "runs/job/checkpoints");
  return [flags](const Words& words) {
    return run_on_checkpoints(words, [&](parallel::Communicator& world) { flags->run(world); });
  };
}

}  // namespace braid::cli
