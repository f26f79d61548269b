// Flags that several commands have.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/saved_model/commands.h"
#include "launch/launcher.h"

namespace braid::cli {

/// Refuses a path that looks like a URL, unless it is that of a bucket.
CLI::Validator path_or_bucket();

CLI::Option* add_number(CLI::App& command, const char* name, std::optional<int>& value, int least, int most,
                        const char* help);
/// It also takes the name of a checkpoint's folder.
CLI::Option* add_step(CLI::App& command, const char* flag, std::optional<int64_t>& step, const char* help);
CLI::Option* add_run(CLI::App& command, std::optional<std::string>& run);
/// Those that say which trained model to use.
void add_model_choice(CLI::App& command, ModelChoice& choice);
/// Those that say how to reach the nodes.
void add_host_flags(CLI::App& command, launch::LaunchOptions& options);

}  // namespace braid::cli
