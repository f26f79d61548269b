// braid netbench
#include "cli/commands.h"
#include "cli/netbench/arguments.h"
#include "launch/launcher.h"
#include "launch/worker/rank.h"

namespace braid::cli {

Command netbench_command(CLI::App& command) {
  const auto flags = std::make_shared<NetbenchArguments>();
  flags->add_to(command);
  command.footer("Example: braid launch --hostfile hosts netbench -b 8 -e 128M -f 2");
  return [flags](const Words& words) {
    const launch::Launch::Kind launcher = launch::detect_launch().kind;
    if (flags->ranks > 1 && launcher == launch::Launch::Kind::none) {
      return with_output_checked(launch::launch_locally(flags->ranks, words));
    }
    return with_output_checked(launch::run_as_rank([&](parallel::Communicator& world) {
      if (flags->ranks > 1 && (flags->ranks != world.size() || launcher != launch::Launch::Kind::braid)) {
        throw AgreedError(ExitStatus::bad_input,
                          fmt::format("-g is {}, but each of a launcher's ranks has one device; give -g 1, "
                                      "and start a rank for each",
                                      flags->ranks));
      }
      netbench(flags->options, world);
    }));
  };
}

}  // namespace braid::cli
