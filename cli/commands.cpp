#include "cli/commands.h"

#include "checkpoints/storage/search.h"
#include "launch/worker/rank.h"
#include "parallel/comm/agreement.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid {

int with_output_checked(int status) {
  if (status == 0) {
    require_output_written();
  }
  return status;
}

int run_printing(const std::function<void(Communicator&)>& body) {
  return run_as_rank([&](Communicator& world) {
    body(world);
    together(world, require_output_written);
  });
}

int run_on_first_rank(const std::function<void()>& body) {
  return run_printing([&](Communicator& world) { on_first_rank(world, body); });
}

int run_on_checkpoints(const Words& words, const std::function<void(Communicator&)>& body) {
  return run_printing([&](Communicator& world) {
    try {
      body(world);
    } catch (const OnOtherNodes& error) {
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
  const auto complain = [&](const auto& /*anything*/) -> PreflightResult {
    throw AgreedError(ExitStatus::bad_input, message);
  };
  return run_as_rank(complain, {complain});
}

}  // namespace braid
