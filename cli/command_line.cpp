// The command line, of Braid's own program and of users'.
#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>

#include "cli/commands.h"
#include "cli/custom_main.h"
#include "data/datasets/custom_formats.h"
#include "generated/build_options.h"
#include "kernels/cpu/memory_pool.h"
#include "launch/worker/rank.h"
#include "models/families.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/version.h"

namespace braid::cli {
namespace {

struct CommandEntry {
  const char* name;
  const char* summary;
  Command (*add_flags)(CLI::App&);
};

constexpr auto commands = std::to_array<CommandEntry>({
    {"train", "Train a job: alone, or as one rank under mpirun, srun, torchrun or braid launch",
     train_command},
    {"prepare", "Check and tokenize a job's data ahead of time", prepare_command},
    {"eval", "Measure a model's loss and perplexity on a job's validation data", eval_command},
    {"sample", "Generate text from a trained model", sample_command},
    {"launch", "Run a braid command on several ranks, of this machine or of many", launch_command},
    {"agent", "", agent_command},
    {"verify", "Check that a job's result does not depend on the plan", verify_command},
    {"plan", "Rank the plans for a job on a cluster, without running it", plan_command},
    {"calibrate", "Fit a cluster file's constants to measured runs", calibrate_command},
    {"checkpoint", "List, verify, collect or export checkpoints", checkpoint_command},
    {"netbench", "Time and check transfers between ranks", netbench_command},
    {"doctor", "Check that machines are set up for training", doctor_command},
    {"report", "Write report.html, with a run's plots, into its folder", report_command},
});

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

void register_additions(const Additions& additions) {
  for (const CustomModel& custom : additions.models) {
    models::add_family(
        {.name = lower_case(custom.name),
         .task = custom.task,
         .build = [build = custom.build](Model& model,
                                         const models::ModelConfig& config) { build(model, config.options); },
         .options = custom.options});
  }
  for (CustomData format : additions.data) {
    format.name = lower_case(format.name);
    if (std::ranges::count(data::custom_formats(), format.name, &CustomData::name) > 0) {
      throw failure("the program adds the data format \"{}\" twice", format.name);
    }
    data::custom_formats().push_back(std::move(format));
  }
}

int run_command(int argc, char** argv) {
  CLI::App app("Braid trains one model on many devices, and chooses how to split the work.", "braid");
  app.set_version_flag("--version", "braid " + version() + "\n" + back_ends);
  app.require_subcommand(0, 1);
  app.footer("Example: braid launch -n 2 train job.toml");
  std::map<const CLI::App*, Command> runners;
  for (const CommandEntry& entry : commands) {
    CLI::App* command = app.add_subcommand(entry.name, entry.summary);
    runners[command] = entry.add_flags(*command);
  }
  try {
    app.parse(words_of(argc, argv));
    if (app.get_subcommands().empty()) {
      throw CLI::RequiredError(
          "A command (train, launch, prepare, eval, plan, calibrate, verify, checkpoint, sample, netbench, "
          "doctor or report)");
    }
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ExtrasError& /*names the program again*/) {
    return refuse_command_line(fmt::format("these words were not expected: {}; see --help{}",
                                           fmt::join(app.remaining(true), " "),
                                           launch::detect_launch().kind == launch::Launch::Kind::braid
                                               ? ". The flags of `braid launch` go before its command"
                                               : ""));
  } catch (const CLI::ParseError& error) {
    return refuse_command_line(fmt::format("{}; see --help", error.what()));
  }
  return runners.at(app.get_subcommands().front())(Words(argv + 1, argv + argc));
}

}  // namespace
}  // namespace braid::cli

int braid::run(int argc, char** argv, const Additions& additions) {
  try {
    reserve_standard_streams();
    kernels::memory_pool::install();
    std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files then makes an error like any other.
    cli::register_additions(additions);
    return cli::run_command(argc, argv);
  } catch (const std::exception& error) {
    return launch::report(error);
  }
}
