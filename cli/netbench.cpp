// braid netbench
#include "cli/commands.h"
#include "cli/netbench/arguments.h"
#include "launch/launcher.h"
#include "launch/worker/rank.h"

namespace braid {

Command netbench_command(CLI::App& command) {
  const auto flags = std::make_shared<NetbenchArguments>();
  flags->add_to(command);
  command.footer("Example: braid launch --hostfile hosts netbench -b 8 -e 128M -f 2");
  return [flags](const Words& words) {
    const Launch::Kind launcher = detect_launch().kind;
    if (flags->ranks > 1 && launcher == Launch::Kind::none) {
      return with_output_checked(launch_locally(flags->ranks, words));
    }
    return with_output_checked(run_as_rank([&](Communicator& world) {
      if (flags->ranks > 1 && (flags->ranks != world.size() || launcher != Launch::Kind::braid)) {
        throw AgreedError(ExitStatus::bad_input,
                          fmt::format("-g is {}, but each of a launcher's ranks has one device; give -g 1, "
                                      "and start a rank for each",
                                      flags->ranks));
      }
      netbench(flags->options, world);
    }));
  };
}

}  // namespace braid
