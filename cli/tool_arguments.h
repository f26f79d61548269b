// The commands that check machines and show runs.
#pragma once

#include "cli/doctor/doctor.h"
#include "cli/launch_arguments.h"
#include "cli/netbench/arguments.h"
#include "cli/report/report.h"
#include "launch/worker/rank.h"
#include "parallel/comm/agreement.h"

namespace braid {

class ToolArguments {
 public:
  void add_to(CLI::App& app) {
    netbench_command_ = app.add_subcommand("netbench", "Time and check transfers between ranks");
    netbench_.add_to(*netbench_command_);
    netbench_command_->footer("Example: braid launch --hostfile hosts netbench -b 8 -e 128M -f 2");

    doctor_command_ = app.add_subcommand("doctor", "Check that machines are set up for training");
    add_host_flags(*doctor_command_, hosts_);
    for (const char* flag : {"--ssh-command", "--ssh-port", "--master-port"}) {
      doctor_command_->get_option(flag)->needs("--hostfile");
    }
    doctor_command_->add_option("--dir", folder_, "A folder on the disk that jobs will write to")
        ->type_name("DIR");
    doctor_command_->footer("Example: braid doctor --hostfile hosts");

    report_command_ = app.add_subcommand("report", "Write report.html, with a run's plots, into its folder");
    report_command_->add_option("dir", folder_, "The run's output folder")->required()->type_name("RUN_DIR");
    report_command_->footer("Example: braid report runs/job");
  }

  /// The exit status, if the command was one of these. `words` are the program's arguments.
  std::optional<int> run(const std::vector<std::string>& words) const {
    const bool is_launched = detect_launch().kind != Launch::Kind::none;
    if (netbench_command_->parsed()) {
      if (netbench_.ranks > 1 && !is_launched) {
        return launch_locally(netbench_.ranks, words);
      }
      return run_as_rank([&](Communicator& world) { run_netbench(world); });
    }
    if (doctor_command_->parsed()) {
      if (!hosts_.hostfile || is_launched) {
        return run_as_rank([&](Communicator& world) { doctor(folder_, world); });
      }
      LaunchOptions options = hosts_;
      options.command = {"doctor", "--dir", folder_};
      return launch(options);
    }
    if (!report_command_->parsed()) {
      return std::nullopt;
    }
    return run_as_rank([&](Communicator& world) { on_first_rank(world, [&] { write_report(folder_); }); });
  }

 private:
  void run_netbench(Communicator& world) const {
    if (netbench_.ranks > 1 &&
        (netbench_.ranks != world.size() || detect_launch().kind != Launch::Kind::braid)) {
      throw AgreedError(ExitStatus::bad_input,
                        fmt::format("-g is {}, but each of a launcher's ranks has one device; give -g 1, and "
                                    "start a rank for each",
                                    netbench_.ranks));
    }
    netbench(netbench_.options, world);
  }

  CLI::App* netbench_command_ = nullptr;
  CLI::App* doctor_command_ = nullptr;
  CLI::App* report_command_ = nullptr;
  NetbenchArguments netbench_;
  LaunchOptions hosts_;
  std::filesystem::path folder_ = ".";
};

}  // namespace braid
