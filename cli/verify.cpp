// braid verify
#include "cli/verify/verify.h"

#include "cli/commands.h"
#include "cli/job_arguments.h"
#include "launch/launcher.h"
#include "parallel/comm/in_process.h"

namespace braid::cli {
namespace {

struct VerifyFlags {
  JobArguments job;
  VerifyOptions options;
  std::optional<int> ranks;
};

// Alone, verify makes its ranks as threads. Under a launcher it uses the launcher's.
int run_verify(const JobArguments& job, const VerifyOptions& options, std::optional<int> ranks) {
  const auto body = [&](parallel::Communicator& world) { verify(job.read_resolved(world), options, world); };
  return run_printing([&](parallel::Communicator& world) {
    if (world.size() == 1) {
      return parallel::run_in_process(ranks.value_or(2), body);
    }
    if (ranks.value_or(world.size()) != world.size()) {
      throw AgreedError(ExitStatus::bad_input,
                        fmt::format("-n is {}, but the launcher started {} ranks; leave it out",
                                    ranks.value_or(0), world.size()));
    }
    body(world);
  });
}

}  // namespace

Command verify_command(CLI::App& command) {
  const auto flags = std::make_shared<VerifyFlags>();
  flags->job.add_to(command);
  command.add_option("-n", flags->ranks, "The number of ranks (default: the launcher's, or 2)")
      ->check(CLI::Range(1, launch::max_slots));
  command.add_option("--trials", flags->options.trials, "Random plans for each check")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  command.add_option("--steps", flags->options.steps, "Steps in each trial")
      ->check(CLI::Range(3, 100000))
      ->capture_default_str();
  command.add_option("--seed", flags->options.seed, "Chooses the plans")->capture_default_str();
  command.footer("Example: braid verify job.toml -n 3");
  return [flags](const Words& /*words*/) { return run_verify(flags->job, flags->options, flags->ranks); };
}

}  // namespace braid::cli
