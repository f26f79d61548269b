// braid eval: a model's loss on a job's validation data.
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/job_arguments.h"
#include "runtime/evaluator.h"
#include "runtime/metrics/jsonl.h"
#include "runtime/metrics/wording.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

struct EvalFlags {
  JobArguments job;
  runtime::EvaluatorOptions options;
  bool prints_json = false;
};

// Standard output has only the result.
void announce_evaluation(const runtime::Evaluator& evaluator) {
  const runtime::Session& session = evaluator.session();
  for (const std::string& warning : session.data.warnings) {
    tell_user("warning: " + warning);
  }
  for (const auto* notes : {&session.data.notes, &evaluator.notes()}) {
    std::ranges::for_each(*notes, tell_user);
  }
  if (!data::has_validation_data(session.job.data)) {
    tell_user(fmt::format(
        "the job has no validation data, so this evaluates {} of its training data; data.validation "
        "names other data, and train.eval_samples sets a limit",
        counted(session.data.train.size(), "sample")));
  }
}

const char* evaluated_split(const runtime::Evaluator& evaluator) {
  return data::has_validation_data(evaluator.session().job.data) ? "validation" : "training";
}

void print_evaluation_json(const runtime::Evaluator& evaluator, const runtime::Evaluation& evaluation) {
  const runtime::EvaluatedModel& model = evaluator.model();
  planner::Json result = runtime::evaluation_json(evaluation);
  result["model"] = model.path.empty() ? planner::Json() : planner::Json(model.path.string());
  result["step"] = model.step;
  result["data"] = evaluated_split(evaluator);
  result["precision"] = name_of(evaluator.session().model->spec().precision);
  print(result.dump(-1, ' ', false, planner::Json::error_handler_t::replace) + "\n");
}

void print_evaluation(const runtime::Evaluator& evaluator, const runtime::Evaluation& evaluation) {
  print(fmt::format("Evaluated {}\nLoss on the {} data, in {}: {}\n", evaluator.model().description,
                    evaluated_split(evaluator), name_of(evaluator.session().model->spec().precision),
                    runtime::describe_score(evaluation, evaluation)));
  for (const auto& [name, score] : evaluation.sources) {
    print(fmt::format("  {} ({}, {}): {}\n", name.files, counted(score.samples, "sample"),
                      counted(score.targets, "target"), runtime::describe_score(score, evaluation)));
  }
}

void run_eval(const EvalFlags& flags, parallel::Communicator& world) {
  runtime::Evaluator evaluator(flags.job.read_resolved(world), flags.options, world);
  on_first_rank(world, [&] { announce_evaluation(evaluator); });
  const runtime::Evaluation evaluation = evaluator.evaluate();
  on_first_rank(
      world, [&] { (flags.prints_json ? print_evaluation_json : print_evaluation)(evaluator, evaluation); });
}

}  // namespace

Command eval_command(CLI::App& command) {
  const auto flags = std::make_shared<EvalFlags>();
  flags->job.add_to(command);
  command
      .add_option("--model", flags->options.model,
                  "A checkpoint, a Hugging Face folder or a PEFT adapter; by default the job's latest "
                  "checkpoint, or its start")
      ->check(path_or_bucket())
      ->type_name("DIR");
  add_run(command, flags->options.run);
  command.add_flag("--json", flags->prints_json, "Print the result as one JSON object");
  command.footer("Example: braid eval job.toml --set data.validation=test.jsonl");
  return [flags](const Words& words) {
    return run_on_checkpoints(words, [&](parallel::Communicator& world) { run_eval(*flags, world); });
  };
}

}  // namespace braid::cli
