// The commands. Each is in the file of its name, and cli/command_line.cpp lists them.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <vector>

#include "parallel/comm/communicator.h"

namespace braid::cli {

/// The program's arguments, as they were typed.
using Words = std::vector<std::string>;

/// Runs a command once its flags are parsed, and returns the exit status.
using Command = std::function<int(const Words&)>;

// Each adds its flags to `command`.
Command train_command(CLI::App& command);
Command prepare_command(CLI::App& command);
Command eval_command(CLI::App& command);
Command sample_command(CLI::App& command);
Command launch_command(CLI::App& command);
Command agent_command(CLI::App& command);
Command verify_command(CLI::App& command);
Command plan_command(CLI::App& command);
Command calibrate_command(CLI::App& command);
Command checkpoint_command(CLI::App& command);
Command netbench_command(CLI::App& command);
Command doctor_command(CLI::App& command);
Command report_command(CLI::App& command);

/// Runs `body` on this rank. What it prints is its result, so a failure to print is an error.
int run_printing(const std::function<void(parallel::Communicator&)>& body);
/// The same for a command that needs one process. Under a launcher, the first rank runs it.
int run_on_first_rank(const std::function<void()>& body);
/// The same for a command that reads checkpoints. If they are on other nodes, it says how to launch `words`
/// there.
int run_on_checkpoints(const Words& words, const std::function<void(parallel::Communicator&)>& body);

/// Returns `status`, unless the command succeeded and its output could not be written.
int with_output_checked(int status);

/// Exits with bad input. Under a launcher every rank has the same command line, so only one prints the
/// message.
int refuse_command_line(const std::string& message);

}  // namespace braid::cli
