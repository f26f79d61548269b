#pragma once

#include <functional>
#include <string>

#include "launch/agent/worker_protocol.h"
#include "parallel/comm/communicator.h"

namespace braid {

/// The launcher that started this process, as its environment tells.
struct Launch {
  enum class Kind { none, braid, mpi, srun, torchrun };

  Kind kind = Kind::none;
  std::string name;
  int rank = 0;
  int world = 1;
  /// Otherwise the launcher does not say, and `world` is the least that it can be.
  bool world_is_exact = true;
  std::string evidence;  ///< A sentence that names the variables, for a user who did not expect a launcher.
};

Launch detect_launch();

/// What a command does under an agent, before it has a rank and as it gets one.
struct Preflight {
  std::function<Findings(const WorkerConfig&)> check = [](const WorkerConfig& /*worker_config*/) {
    return Findings();
  };
  std::function<void(const Generation&)> adopt = [](const Generation& /*generation*/) {};
};

/// Joins the other ranks that the launcher started, if there are any, and runs `body`. Returns the exit
/// status. If any rank throws, all stop, and one cause is printed.
int run_as_rank(const std::function<void(Communicator&)>& body, const Preflight& preflight = {});

/// Prints an error for the user, and returns the status to exit with.
int report(const std::exception& error);

}  // namespace braid
