// Evaluates a model on a job's data without training it, for `braid eval`.
#pragma once

#include "runtime/autotune/plan_switcher.h"
#include "runtime/engine/evaluation.h"
#include "runtime/resume/checkpoint_reader.h"

namespace braid::runtime {

struct EvaluatorOptions {
  /// A checkpoint, a folder of them, a Hugging Face folder or a PEFT adapter. By default it is the job's
  /// newest checkpoint, or without one, the weights that the job starts from.
  std::optional<std::filesystem::path> model;
  std::optional<std::string> run;
};

struct EvaluatedModel {
  std::string description;     ///< Such as "the job's latest checkpoint, runs/job/checkpoints/step-00000100".
  std::filesystem::path path;  ///< Empty for random weights.
  int64_t step = 0;            ///< Zero unless it is a checkpoint.
};

/// Holds only the model's working weights, and writes nothing but the token cache. Every call that is not
/// const is collective.
class Evaluator {
 public:
  /// Opens the data, chooses a plan and loads the weights.
  Evaluator(const config::Job& job, const EvaluatorOptions& options, parallel::Communicator& host);

  const Session& session() const { return *session_; }
  const EvaluatedModel& model() const { return model_; }
  /// Sentences for the user.
  const std::vector<std::string>& notes() const { return notes_; }

  Evaluation evaluate();

 private:
  void choose_model(const std::optional<std::filesystem::path>& path);
  void require_usable_checkpoint(const checkpoints::Manifest& now, bool is_jobs_own);
  void find_references(const config::Job& original);
  AppliedDecision choose_plan();
  void load_checkpoint(const parallel::Layout& layout);

  std::shared_ptr<Session> session_;
  std::unique_ptr<CheckpointReader> checkpoint_;  // Null unless it has found one.
  EvaluatedModel model_;
  std::vector<std::string> notes_;
  parallel::TrainState state_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace braid::runtime
