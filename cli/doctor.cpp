// braid doctor
#include "cli/doctor/doctor.h"

#include "cli/commands.h"
#include "cli/flags.h"
#include "launch/worker/rank.h"

namespace braid::cli {

Command doctor_command(CLI::App& command) {
  const auto hosts = std::make_shared<launch::LaunchOptions>();
  const auto folder = std::make_shared<std::filesystem::path>(".");
  add_host_flags(command, *hosts);
  for (const char* flag : {"--ssh-command", "--ssh-port", "--master-port", "--env"}) {
    command.get_option(flag)->needs("--hostfile");
  }
  command.add_option("--dir", *folder, "A folder on the disk that jobs will write to, or an s3:// URL")
      ->check(path_or_bucket())
      ->type_name("DIR");
  command.footer("Example: braid doctor --hostfile hosts");
  return [hosts, folder](const Words& /*words*/) {
    if (!hosts->hostfile || launch::detect_launch().kind != launch::Launch::Kind::none) {
      return with_output_checked(
          launch::run_as_rank([&](parallel::Communicator& world) { doctor(*folder, world); }));
    }
    hosts->command = {"doctor", "--dir", *folder};
    return with_output_checked(launch::launch(*hosts));
  };
}

}  // namespace braid::cli
