// braid doctor
#include "cli/doctor/doctor.h"

#include "cli/commands.h"
#include "cli/flags.h"
#include "launch/worker/rank.h"

namespace braid {

Command doctor_command(CLI::App& command) {
  const auto hosts = std::make_shared<LaunchOptions>();
  const auto folder = std::make_shared<std::filesystem::path>(".");
  add_host_flags(command, *hosts);
  for (const char* flag : {"--ssh-command", "--ssh-port", "--master-port"}) {
    command.get_option(flag)->needs("--hostfile");
  }
  command.add_option("--dir", *folder, "A folder on the disk that jobs will write to")->type_name("DIR");
  command.footer("Example: braid doctor --hostfile hosts");
  return [hosts, folder](const Words& /*words*/) {
    if (!hosts->hostfile || detect_launch().kind != Launch::Kind::none) {
      return with_output_checked(run_as_rank([&](Communicator& world) { doctor(*folder, world); }));
    }
    hosts->command = {"doctor", "--dir", *folder};
    return with_output_checked(launch(*hosts));
  };
}

}  // namespace braid
