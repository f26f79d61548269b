// braid train
#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/job_arguments.h"
#include "config/job_inputs.h"
#include "launch/worker/rank.h"
#include "runtime/elasticity.h"
#include "runtime/trainer.h"
#include "support/object_store.h"
#include "support/terminal.h"

namespace braid::cli {
namespace {

struct TrainFlags {
  JobArguments job;
  checkpoints::StartOptions start;
  bool prints_job = false;
};

void add_start_flags(CLI::App& command, checkpoints::StartOptions& options) {
  CLI::Option* restart =
      command.add_flag("--restart", options.restarts,
                       "Train from step 0, and move the job's checkpoints to set-aside-* folders");
  CLI::Option* step =
      add_step(command, "--resume-from", options.step, "Resume from this step, and set later ones aside");
  CLI::Option* changes =
      command.add_option("--allow-change", options.allowed_changes, "Resume although these have changed")
          ->check(CLI::IsMember({"data", "seed", "batch"}))
          ->delimiter(',')
          ->allow_extra_args(false);
  add_run(command, options.run);
  restart->excludes(step, changes);
}

// Under an agent the job is read before the ranks meet, so that a node with another one never disturbs them.
int run_train(const JobArguments& arguments, checkpoints::StartOptions start) {
  std::optional<config::JobFile> file;
  const auto check = [&](const launch::WorkerConfig& worker) {
    std::optional<WaitingOutOutages> recovering;
    if (!worker.job_texts.empty()) {
      recovering.emplace();  // This node has read the job's inputs before.
    }
    const std::vector<std::string> texts =
        worker.job_texts.empty() ? arguments.read_texts() : worker.job_texts;
    config::deepspeed::JobSources sources = arguments.sources(texts);
    if (const auto pin = worker.data_files.find(pinned_model); pin != worker.data_files.end()) {
      sources.assignments.push_back(fmt::format("model.from={:?}", pin->second.at(0)));
    }
    const config::Job& job = file.emplace(std::move(sources)).provisional();
    start.is_elastic = !worker.rank_counts.empty();
    start.data_files = config::pinned_inputs(job, worker.data_files);
    if (worker.is_node_leader && start.is_elastic) {
      runtime::require_elastic(job, worker.rank_counts);
    }
    const launch::JobTraits traits{
        .identity =
            worker.is_node_leader ? runtime::identity_of(job, start) : std::map<std::string, std::string>(),
        .can_resume = job.checkpoint.has_value(),
        .is_node_local = job.checkpoint && job.checkpoint->storage != checkpoints::CheckpointStorage::shared,
        .has_bucket = job.checkpoint && is_in_bucket(job.checkpoint->shared_dir.value_or("")),
        .data_files = start.data_files};
    return launch::PreflightResult{traits, job.output_dir / "logs", texts, config::withheld_from_output(job)};
  };
  const auto adopt = [&](const Generation& generation) {
    start.generation = generation;
    // These flags are for the job's first start, not for its recoveries.
    if (generation.job_has_begun) {
      start.restarts = false;
      start.step.reset();
      start.run.reset();
    }
  };
  const auto body = [&](parallel::Communicator& world) {
    runtime::train(file ? *file : arguments.read(world), start, world);
  };
  return launch::run_as_rank(body, {check, adopt});
}

}  // namespace

Command train_command(CLI::App& command) {
  const auto flags = std::make_shared<TrainFlags>();
  flags->job.add_to(command);
  add_start_flags(command, flags->start);
  command.add_flag("--print-job", flags->prints_job, "Print the equivalent single job file, and stop");
  command.footer("Example: braid train job.toml --set train.steps=100");
  return [flags](const Words& /*words*/) {
    if (!flags->prints_job) {
      return run_train(flags->job, flags->start);
    }
    return run_printing([&](parallel::Communicator& world) {
      on_first_rank(world, [&] { print(flags->job.equivalent_text(world.size())); });
    });
  };
}

}  // namespace braid::cli
