// braid calibrate
#include "cli/plan/calibrate.h"

#include "cli/commands.h"

namespace braid::cli {

Command calibrate_command(CLI::App& command) {
  const auto options = std::make_shared<CalibrateOptions>();
  command.add_option("runs", options->runs, "Measured runs, one to a line")
      ->required()
      ->type_name("RUNS.csv");
  command.add_option("--cluster", options->cluster, "The machines that they ran on")
      ->required()
      ->type_name("CLUSTER.toml");
  command.add_option("--output", options->output, "Where to write the fitted cluster file")
      ->required()
      ->type_name("FITTED.toml");
  command.add_option("--check", options->check, "Other runs, to score the fit on")->type_name("RUNS.csv");
  command.add_flag("--list", options->lists_runs, "Print each run's measured and predicted time");
  command.footer("Example: braid calibrate runs.csv --cluster cluster.toml --output fitted.toml");
  return [options](const Words& /*words*/) { return run_on_first_rank([&] { calibrate(*options); }); };
}

}  // namespace braid::cli
