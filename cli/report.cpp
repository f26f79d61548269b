// braid report
#include "cli/report/report.h"

#include "cli/commands.h"
#include "cli/flags.h"

namespace braid::cli {

Command report_command(CLI::App& command) {
  const auto folder = std::make_shared<std::filesystem::path>();
  command.add_option("dir", *folder, "The run's output folder, or the s3:// folder of its checkpoints")
      ->check(path_or_bucket())
      ->required()
      ->type_name("RUN_DIR");
  command.footer("Example: braid report runs/job");
  return [folder](const Words& /*words*/) { return run_on_first_rank([&] { write_report(*folder); }); };
}

}  // namespace braid::cli
