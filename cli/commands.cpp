#include "cli/commands.h"

#include "checkpoints/storage/search.h"
#include "launch/worker/rank.h"
#include "parallel/comm/agreement.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {

int with_output_checked(int status) {
  if (status == 0) {
    require_output_written();
  }
  return status;
}

int run_printing(const std::function<void(parallel::Communicator&)>& body) {
  return launch::run_as_rank([&](parallel::Communicator& world) {
    body(world);
    with_synced_errors(world, require_output_written);
  });
}

int run_on_first_rank(const std::function<void()>& body) {
  return run_printing([&](parallel::Communicator& world) { on_first_rank(world, body); });
}

int run_on_checkpoints(const Words& words, const std::function<void(parallel::Communicator&)>& body) {
  return run_printing([&](parallel::Communicator& world) {
    try {
      body(world);
    } catch (const checkpoints::OnOtherNodes& error) {
      std::string line = "braid launch --hostfile HOSTFILE";
      for (const std::string& word : words) {
        line += " " + quoted_for_shell(word);
      }
      throw AgreedError(
          error.status(),
          fmt::format("{}\n  The storage is node-local, so launch this on all of the job's nodes:\n    {}",
                      error.what(), line));
    }
  });
}

int refuse_command_line(const std::string& message) {
  const auto complain = [&](const auto& /*anything*/) -> launch::PreflightResult {
    throw AgreedError(ExitStatus::bad_input, message);
  };
  return launch::run_as_rank(complain, {complain});
}

}  // namespace braid::cli
