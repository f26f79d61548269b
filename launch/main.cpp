// The command line.
#include <CLI/CLI.hpp>
#include <algorithm>

#include "kernels/cpu/memory_pool.h"
#include "launch/launcher.h"
#include "launch/rank.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/in_process.h"
#include "runtime/trainer.h"
#include "runtime/verify/verify.h"

namespace braid {
namespace {

constexpr int most_local_ranks = 1024;

struct JobArguments {
  std::string file;
  std::vector<std::string> assignments;

  void add_to(CLI::App& command) {
    command.add_option("job", file, "The job file")->required()->type_name("JOB.toml");
    command.add_option("--set", assignments, "Override a key of the job file; may be repeated")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
  }

  Job read(Communicator& world) const {
    Job job;
    together(world, [&] { job = read_job(file, assignments); });
    return job;
  }
};

// Flags take - or _ alike. CLI11 wants the words last to first.
std::vector<std::string> words_of(int argc, char** argv) {
  std::vector<std::string> words(argv + 1, argv + argc);
  for (std::string& word : words) {
    if (word.starts_with("--")) std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
  }
  std::ranges::reverse(words);
  return words;
}

// Under a launcher every rank has the same command line, so they meet to have one of them say what is wrong.
int refuse(const std::string& message) {
  return run_as_rank([&](Communicator& /*world*/) { throw AgreedError(ExitStatus::bad_input, message); });
}

// Alone, verify makes its ranks as threads. Under a launcher it uses the launcher's.
int run_verify(const JobArguments& job, const VerifyOptions& options, std::optional<int> ranks) {
  const auto body = [&](Communicator& world) { verify(job.read(world), options, world); };
  return run_as_rank([&](Communicator& world) {
    if (world.size() == 1) return run_in_process(ranks.value_or(2), body);
    if (ranks.value_or(world.size()) != world.size()) {
      throw AgreedError(ExitStatus::bad_input,
                        fmt::format("-n is {}, but the launcher started {} ranks; leave it out",
                                    ranks.value_or(0), world.size()));
    }
    body(world);
  });
}

int run(int argc, char** argv) {
  CLI::App app("Braid trains one model on many devices, and chooses how to split the work.", "braid");
  app.set_version_flag("--version", "braid " BRAID_VERSION);
  app.require_subcommand(0, 1);

  JobArguments job;
  CLI::App* train_command =
      app.add_subcommand("train", "Train a job: alone, or as one rank under mpirun or braid launch");
  job.add_to(*train_command);
  train_command->footer("Example: braid train job.toml --set train.steps=100");

  std::optional<int> ranks;
  CLI::App* launch_command =
      app.add_subcommand("launch", "Run a braid command on several ranks of this machine");
  launch_command->add_option("-n", ranks, "The number of ranks")
      ->required()
      ->check(CLI::Range(1, most_local_ranks));
  launch_command->prefix_command()->footer("Example: braid launch -n 2 train job.toml");

  VerifyOptions options;
  CLI::App* verify_command =
      app.add_subcommand("verify", "Check that a job's result does not depend on the plan");
  job.add_to(*verify_command);
  verify_command->add_option("-n", ranks, "The number of ranks (default: the launcher's, or 2)")
      ->check(CLI::Range(1, most_local_ranks));
  verify_command->add_option("--trials", options.trials, "Random plans for each check")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  verify_command->add_option("--steps", options.steps, "Steps in each trial")
      ->check(CLI::Range(3, 100000))
      ->capture_default_str();
  verify_command->add_option("--seed", options.seed, "Chooses the plans")->capture_default_str();
  verify_command->footer("Example: braid verify job.toml -n 3");

  // The words after launch's own flags are a command for its workers, not one more for this process.
  launch_command->preparse_callback([&](size_t /*words*/) { app.require_subcommand(1, 1); });
  try {
    app.parse(words_of(argc, argv));
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command (train, launch or verify)");
    if (launch_command->parsed() && launch_command->remaining().empty()) {
      throw CLI::RequiredError("A command to launch, such as `train job.toml`,");
    }
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return refuse(fmt::format("{}; see --help", error.what()));
  }

  if (train_command->parsed()) {
    return run_as_rank([&](Communicator& world) { train(job.read(world), world); });
  }
  if (verify_command->parsed()) return run_verify(job, options, ranks);
  if (const Launch outer = detect_launch(); outer.world > 1) {
    return refuse(fmt::format(
        "{} has already started {} ranks, and each would launch its own copy of the job; use one launcher",
        outer.name, outer.world));
  }
  launch_locally(ranks.value_or(1), launch_command->remaining());
  return 0;
}

}  // namespace
}  // namespace braid

int main(int argc, char** argv) {
  try {
    braid::memory_pool::install();
    return braid::run(argc, argv);
  } catch (const std::exception& error) {
    return braid::report(error);
  }
}
