// braid plan
#include <cmath>

#include "cli/commands.h"
#include "cli/job_arguments.h"
#include "cli/plan/advice.h"
#include "support/files.h"
#include "support/units.h"

namespace braid::cli {
namespace {

struct PlanFlags {
  AdviceOptions options;
  std::string objective = "time";
  std::optional<std::string> deadline;

  void add_to(CLI::App& command) {
    command.add_option("--cluster", options.cluster, "The machines to plan for")->type_name("CLUSTER.toml");
    command.add_option("--profile", options.profile, "A run's profile.json, to take measured times from")
        ->type_name("FILE");
    command
        .add_option("--netbench", options.netbench, "What braid netbench printed, to take a link's rate from")
        ->needs("--cluster")
        ->allow_extra_args(false)
        ->type_name("FILE");
    command.add_option("--objective", objective, "What to minimize")
        ->check(CLI::IsMember({"time", "cost"}))
        ->capture_default_str();
    command.add_option("--budget", options.goal.budget, "The most that the job may cost")
        ->check(CLI::Range(1e-9, 1e18));
    command.add_option("--deadline", deadline, "The longest that the job may take, such as 90m, 12h or 3d")
        ->type_name("TIME");
    command.add_option("--top", options.count, "How many plans to list")
        ->check(CLI::Range(1, 1000))
        ->capture_default_str();
    command.add_flag("--json", options.as_json, "Print JSON");
    command.add_option("--trace", options.trace, "Write the best plan's predicted step, for Perfetto")
        ->type_name("FILE");
  }

  void run(const JobArguments& job) {
    if (!options.cluster && !options.profile) {
      throw bad_input("plan needs --cluster, or a run's --profile; see --help");
    }
    if (std::isnan(options.goal.budget.value_or(0))) {
      throw bad_input("--budget must be a number above 0");
    }
    if (options.trace) {
      refuse_to_overwrite(*options.trace, "--trace",
                          {job.file, options.cluster.value_or(""), options.profile.value_or(""),
                           job.config_file().value_or("")});
    }
    for (const std::filesystem::path& file : options.netbench) {
      if (options.trace) {
        refuse_to_overwrite(*options.trace, "--trace", {file});
      }
    }
    options.goal.least_cost = objective == "cost";
    if (deadline) {
      options.goal.deadline_seconds = parse_duration(*deadline);
    }
    if (deadline && !options.goal.deadline_seconds) {
      throw bad_input("--deadline is {}, but it must be a time with its unit, such as 90m, 12h or 3d",
                      *deadline);
    }
    const config::JobFile file = job.read(config::JobUse::plan);
    options.lengths =
        sample_lengths(file.provisional(), [&] { return job.read(config::JobUse::survey).provisional(); });
    advise(file, options);
  }
};

}  // namespace

Command plan_command(CLI::App& command) {
  const auto job = std::make_shared<JobArguments>();
  const auto flags = std::make_shared<PlanFlags>();
  job->add_to(command);
  flags->add_to(command);
  command.footer("Example: braid plan job.toml --cluster cluster.toml");
  return [job, flags](const Words& /*words*/) { return run_on_first_rank([&] { flags->run(*job); }); };
}

}  // namespace braid::cli
