// The command line, of Braid's own program and of users'.
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>

#include "checkpoints/storage/search.h"
#include "cli/checkpoint_arguments.h"
#include "cli/job_arguments.h"
#include "cli/launch_arguments.h"
#include "cli/plan_arguments.h"
#include "cli/prepare.h"
#include "cli/program.h"
#include "cli/tool_arguments.h"
#include "cli/verify/verify.h"
#include "data/datasets/formats.h"
#include "generated/build_options.h"
#include "kernels/cpu/memory_pool.h"
#include "launch/launcher.h"
#include "launch/worker/rank.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/in_process.h"
#include "data/datasets/file_lists.h"
#include "runtime/elasticity.h"
#include "runtime/trainer.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/version.h"

namespace braid {
namespace {

// What a command prints is its result, unless it is training.
int with_output_checked(int status) {
  if (status == 0) {
    require_output_written();
  }
  return status;
}

int run_printing(const std::function<void(Communicator&)>& command) {
  return run_as_rank([&](Communicator& world) {
    command(world);
    together(world, require_output_written);
  });
}

// For commands that need one process. Under a launcher, the first rank runs them.
int run_alone(const std::function<void()>& command) {
  return run_printing([&](Communicator& world) { on_first_rank(world, command); });
}

// Web pages and word processors turn -- into one longer dash.
void refuse_long_dashes(const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    std::string_view name = word;
    bool has_long_dash = false;
    while (true) {
      const auto dashes = {"-",      "\u2010", "\u2011", "\u2012", "\u2013",
                           "\u2014", "\u2015", "\u2212", "\uFF0D"};
      const auto* dash =
          std::ranges::find_if(dashes, [&](const char* each) { return name.starts_with(each); });
      if (dash == dashes.end()) {
        break;
      }
      has_long_dash |= dash != dashes.begin();
      name.remove_prefix(std::strlen(*dash));
    }
    std::error_code ignored;
    if (!has_long_dash || name.empty() || std::isalpha(static_cast<unsigned char>(name[0])) == 0 ||
        std::filesystem::exists(word, ignored)) {
      continue;
    }
    throw CLI::ValidationError(
        fmt::format("{} starts with a long dash, as text pasted from a web page often does. Type it with "
                    "plain hyphens: {}{}",
                    word, name.size() > 1 ? "--" : "-", name));
  }
}

// Flags take - or _ alike. CLI11 wants the words last to first.
std::vector<std::string> words_of(int argc, char** argv) {
  std::vector<std::string> words(argv + 1, argv + argc);
  // A prompt is any text.
  if (std::ranges::count(words, "--prompt") == 0) {
    refuse_long_dashes(words);
  }
  for (std::string& word : words) {
    if (word.starts_with("--")) {
      std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
    }
  }
  std::ranges::reverse(words);
  return words;
}

// Under a launcher every rank has the same command line, so they meet to have one of them say what is wrong.
int refuse(const std::string& message) {
  const auto complain = [&](const auto& /*anything*/) -> Findings {
    throw AgreedError(ExitStatus::bad_input, message);
  };
  return run_as_rank(complain, {complain});
}

// Under an agent the job is read before the ranks meet, so that a node with another one never disturbs them.
int run_train(const JobArguments& arguments, StartOptions start) {
  std::optional<Job> early;
  const auto check = [&](const WorkerConfig& worker_config) {
    const std::vector<std::string> texts =
        worker_config.job_texts.empty() ? arguments.read_texts() : worker_config.job_texts;
    deepspeed::JobSources sources = arguments.sources(texts);
    if (const auto pin = worker_config.data_files.find(pinned_model); pin != worker_config.data_files.end()) {
      sources.assignments.push_back(fmt::format("model.from={:?}", pin->second.at(0)));
    }
    Job& job = early.emplace(deepspeed::job_of(sources));
    start.is_elastic = !worker_config.rank_counts.empty();
    job.start.data_files = worker_config.data_files;
    start.data_files = data_files_of(job);
    job.start = start;
    if (worker_config.speaks_for_node && !worker_config.rank_counts.empty()) {
      require_elastic(job, worker_config.rank_counts);
    }
    const Traits traits{
        .identity = worker_config.speaks_for_node ? identity_of(job) : std::map<std::string, std::string>(),
        .can_resume = job.checkpoint.has_value(),
        .is_node_local = job.checkpoint && job.checkpoint->storage != CheckpointStorage::shared,
        .data_files = start.data_files};
    return Findings{traits, job.output_dir / "logs", texts, withheld_from_output(job)};
  };
  const auto adopt = [&](const Generation& generation) {
    start.generation = generation;
    if (!generation.job_has_begun) {
      return;
    }
    start.restarts = false;
    start.step.reset();
    start.run.reset();
  };
  const auto body = [&](Communicator& world) {
    Job job = early ? *early : arguments.read(world);
    job.start = start;
    train(job, world);
  };
  return run_as_rank(body, {check, adopt});
}

// For the commands that read a checkpoint. `words` are the command line's.
int run_on_checkpoint(const std::vector<std::string>& words,
                      const std::function<void(Communicator&)>& command) {
  return run_printing([&](Communicator& world) {
    try {
      command(world);
    } catch (const OnOtherNodes& error) {
      std::string line = "braid launch --hostfile HOSTFILE";
      for (const std::string& word : words) {
        line += " " + quoted_for_shell(word);
      }
      throw AgreedError(
          error.status(),
          fmt::format("{}\n  The storage is node-local, so launch this on all of the job's nodes:\n    {}",
                      error.what(), line));
    }
  });
}

// Under a launcher, each node fills its own cache.
int run_prepare(const JobArguments& arguments, const PrepareOptions& options) {
  return run_printing([&](Communicator& world) {
    const Job job = arguments.read_fitted(world);
    together(world,
             [&] { world.rank() == 0 ? prepare(job, options) : void(open_data(job, {1, INT32_MAX})); });
    if (job.hub_model && !options.shown) {
      together(world, [&] { fetch_hub_weights(*job.hub_model); });
    }
  });
}

// Alone, verify makes its ranks as threads. Under a launcher it uses the launcher's.
int run_verify(const JobArguments& job, const VerifyOptions& options, std::optional<int> ranks) {
  const auto body = [&](Communicator& world) { verify(job.read_fitted(world), options, world); };
  return run_printing([&](Communicator& world) {
    if (world.size() == 1) {
      return run_in_process(ranks.value_or(2), body);
    }
    if (ranks.value_or(world.size()) != world.size()) {
      throw AgreedError(ExitStatus::bad_input,
                        fmt::format("-n is {}, but the launcher started {} ranks; leave it out",
                                    ranks.value_or(0), world.size()));
    }
    body(world);
  });
}

void adopt(const Additions& additions) {
  for (const CustomModel& custom : additions.models) {
    add_family({.name = lower_case(custom.name),
                .task = custom.task,
                .build = [build = custom.build](Model& model,
                                                const ModelConfig& config) { build(model, config.options); },
                .options = custom.options});
  }
  for (CustomData format : additions.data) {
    format.name = lower_case(format.name);
    if (std::ranges::count(custom_formats(), format.name, &CustomData::name) > 0) {
      throw failure("the program adds the data format \"{}\" twice", format.name);
    }
    custom_formats().push_back(std::move(format));
  }
}

int run_command(int argc, char** argv) {
  CLI::App app("Braid trains one model on many devices, and chooses how to split the work.", "braid");
  app.set_version_flag("--version", "braid " + version() + "\n" + back_ends);
  app.require_subcommand(0, 1);
  app.footer("Example: braid launch -n 2 train job.toml");

  JobArguments job;
  CLI::App* train_command = app.add_subcommand(
      "train", "Train a job: alone, or as one rank under mpirun, srun, torchrun or braid launch");
  job.add_to(*train_command);
  StartOptions start;
  add_start_flags(*train_command, start);
  bool prints_job = false;
  train_command->add_flag("--print-job", prints_job,
                          "Print the job file that says the same as all of this, and stop");
  train_command->footer("Example: braid train job.toml --set train.steps=100");

  PrepareOptions preparing;
  CLI::App* prepare_command = app.add_subcommand("prepare", "Check and tokenize a job's data ahead of time");
  job.add_to(*prepare_command);
  CLI::Option* show =
      prepare_command->add_option("--show", preparing.shown, "Print the run's first N samples, as JSON lines")
          ->check(CLI::Range(1, INT32_MAX))
          ->type_name("N");
  prepare_command
      ->add_flag("--decode", preparing.decodes, "Print them as text, with what is trained in brackets")
      ->needs(show);
  prepare_command->footer("Example: braid prepare job.toml --show 3 --decode");

  SampleArguments sampling;
  CLI::App* sample_command = app.add_subcommand("sample", "Print what a trained model makes of a prompt");
  sampling.add_to(*sample_command);
  sample_command->footer("Example: braid sample runs/job/checkpoints --prompt \"Once upon a time\"");

  LaunchOptions launching;
  CLI::App* launch_command =
      app.add_subcommand("launch", "Run a braid command on several ranks, of this machine or of many");
  add_launch_flags(*launch_command, launching);
  launch_command->prefix_command()->footer(
      "Examples: braid launch -n 2 train job.toml\n"
      "braid launch --hostfile hosts --min-nodes 1 --max-nodes 4 train job.toml");

  // Only a console runs this.
  std::string wanted_version;
  CLI::App* agent_command = app.add_subcommand("agent")->group("");
  agent_command->add_option("version", wanted_version)->required();

  std::optional<int> ranks;
  VerifyOptions options;
  CLI::App* verify_command =
      app.add_subcommand("verify", "Check that a job's result does not depend on the plan");
  job.add_to(*verify_command);
  verify_command->add_option("-n", ranks, "The number of ranks (default: the launcher's, or 2)")
      ->check(CLI::Range(1, most_slots));
  verify_command->add_option("--trials", options.trials, "Random plans for each check")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  verify_command->add_option("--steps", options.steps, "Steps in each trial")
      ->check(CLI::Range(3, 100000))
      ->capture_default_str();
  verify_command->add_option("--seed", options.seed, "Chooses the plans")->capture_default_str();
  verify_command->footer("Example: braid verify job.toml -n 3");

  PlanArguments plan;
  CLI::App* plan_command =
      app.add_subcommand("plan", "Rank the plans for a job on a cluster, without running it");
  job.add_to(*plan_command);
  plan.add_to(*plan_command);
  plan_command->footer("Example: braid plan job.toml --cluster cluster.toml");

  CalibrateOptions fit;
  CLI::App* calibrate_command =
      app.add_subcommand("calibrate", "Fit a cluster file's constants to measured runs");
  add_calibrate_flags(*calibrate_command, fit);
  calibrate_command->footer("Example: braid calibrate runs.csv --cluster cluster.toml --output fitted.toml");

  CheckpointArguments checkpoint;
  CLI::App* checkpoint_command =
      app.add_subcommand("checkpoint", "List, verify, collect or export checkpoints");
  checkpoint.add_to(*checkpoint_command);
  checkpoint_command->footer(
      "For node-local storage, launch it on all the nodes. Example: braid checkpoint list "
      "runs/job/checkpoints");

  ToolArguments tools;
  tools.add_to(app);

  // The words after launch's own flags are a command for its workers, not one more for this process.
  launch_command->preparse_callback([&](size_t /*words*/) { app.require_subcommand(1, 1); });
  try {
    app.parse(words_of(argc, argv));
    if (app.get_subcommands().empty()) {
      throw CLI::RequiredError(
          "A command (train, launch, prepare, plan, calibrate, verify, checkpoint, sample, netbench, doctor "
          "or report)");
    }
    if (launch_command->parsed() && launch_command->remaining().empty()) {
      throw CLI::RequiredError("A command to launch, such as `train job.toml`,");
    }
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ExtrasError& /*names the program again*/) {
    return refuse(fmt::format(
        "these words were not expected: {}; see --help{}", fmt::join(app.remaining(true), " "),
        detect_launch().kind == Launch::Kind::braid ? ". The flags of `braid launch` go before its command"
                                                    : ""));
  } catch (const CLI::ParseError& error) {
    return refuse(fmt::format("{}; see --help", error.what()));
  }

  if (prints_job) {
    return run_printing([&](Communicator& world) {
      on_first_rank(world, [&] { print(job.equivalent_text(world.size())); });
    });
  }
  if (train_command->parsed()) {
    return run_train(job, start);
  }
  if (agent_command->parsed()) {
    return serve_as_agent(wanted_version);
  }
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (checkpoint_command->parsed()) {
    return run_on_checkpoint(words, [&](Communicator& world) { checkpoint.run(world); });
  }
  if (prepare_command->parsed()) {
    return run_prepare(job, preparing);
  }
  if (sample_command->parsed()) {
    return run_on_checkpoint(words,
                             [&](Communicator& world) { sample(sampling.model, sampling.options, world); });
  }
  if (plan_command->parsed()) {
    return run_alone([&] { plan.run(job); });
  }
  if (calibrate_command->parsed()) {
    return run_alone([&] { calibrate(fit); });
  }
  if (verify_command->parsed()) {
    return run_verify(job, options, ranks);
  }
  if (const auto status = tools.run(words)) {
    return with_output_checked(*status);
  }
  complete(launching, *launch_command);
  if (const Launch outer = detect_launch();
      outer.world > 1 && (outer.kind == Launch::Kind::braid || !launching.is_for_one_of_many())) {
    return refuse(fmt::format(
        "{} has already started {} ranks, and each would launch its own copy of the job; use one launcher",
        outer.name, outer.world));
  }
  const int status = launch(launching);
  return launch_command->remaining().front() == "train" ? status : with_output_checked(status);
}

}  // namespace

int run(int argc, char** argv, const Additions& additions) {
  try {
    reserve_standard_streams();
    memory_pool::install();
    std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files then makes an error like any other.
    adopt(additions);
    return run_command(argc, argv);
  } catch (const std::exception& error) {
    return report(error);
  }
}

}  // namespace braid
