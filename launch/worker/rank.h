// A rank's entry point: detects the launcher, connects to the other ranks, and reports errors.
#pragma once

#include <functional>
#include <string>

#include "launch/agent/worker_protocol.h"
#include "parallel/comm/communicator.h"

namespace braid::launch {

/// The launcher that started this process, as detected from the environment.
struct Launch {
  enum class Kind { none, braid, mpi, srun, torchrun };

  Kind kind = Kind::none;
  std::string name;
  int rank = 0;
  int world = 1;
  /// If false, the launcher gives no world size, and `world` is a lower bound.
  bool world_is_exact = true;
  std::string evidence;  ///< A sentence that names the variables, for a user who did not expect a launcher.
};

Launch detect_launch();

/// A command's hooks under an agent: `check` runs before the worker has a rank, and `adopt` when it gets one.
struct Preflight {
  std::function<PreflightResult(const WorkerConfig&)> check = [](const WorkerConfig& /*worker_config*/) {
    return PreflightResult();
  };
  std::function<void(const Generation&)> adopt = [](const Generation& /*generation*/) {};
};

/// Joins the other ranks that the launcher started, if there are any, and runs `body`. Returns the exit
/// status. If any rank throws, all stop, and one cause is printed.
int run_as_rank(const std::function<void(parallel::Communicator&)>& body, const Preflight& preflight = {});

/// Prints an error for the user, and returns the status to exit with.
int report(const std::exception& error);

}  // namespace braid::launch
