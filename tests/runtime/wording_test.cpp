#include "runtime/metrics/wording.h"

#include <gtest/gtest.h>

#include "runtime/metrics/jsonl.h"
#include "runtime/metrics/metrics_log.h"
#include "runtime/metrics/tensorboard.h"

namespace braid::runtime {
namespace {

StepFinished preference_step() {
  return {.result = {.step = 120,
                     .loss = 0.6931,
                     .grad_norm = 12.34,
                     .lr = 1e-6,
                     .samples = 4,
                     .targets = 4,
                     .input_tokens = 900,
                     .metrics = {{"reward_margin", 0.12}, {"reward_accuracy", 0.75}}},
          .epoch = 0.48};
}

TEST(ProgressLine, CountsInputTokensAndLeavesOutPartsToFit) {
  const TrainingStarted run{.steps = 130};
  StepFinished step = preference_step();
  EXPECT_EQ(progress_line(run, step, 2, 120),
            "step 120/130  loss 0.6931  reward margin 0.12, accuracy 0.75  lr 1.0e-06  grad norm 12.3  epoch "
            "0.48  20s left");
  for (int64_t columns = 40; columns <= 140; ++columns) {
    EXPECT_LE(progress_line(run, step, 2, columns).size(), columns);
  }
  step.result.metrics.clear();
  EXPECT_EQ(progress_line(run, step, 2, 120),
            "step 120/130  loss 0.6931  lr 1.0e-06  grad norm 12.3  epoch 0.48  450 tokens/s  20s left");
}

TEST(NamedMetrics, ReachTensorBoardForStepsAndForEachSource) {
  const Score score{.metrics = {{"reward_margin", 3}}};
  const Evaluation evaluation{score, {{.name = {1}, .score = score}, {.name = {3}, .score = score}}};
  const std::string records =
      event_records(jsonl_line(preference_step(), "run") + jsonl_line(Evaluated{1, evaluation}, "run"));
  for (const char* tag : {"train/reward_accuracy", "validation/reward_margin", "validation/source_3/loss",
                          "validation/source_3/reward_margin"}) {
    EXPECT_NE(records.find(tag), std::string::npos) << tag;
  }
}

TEST(NamedMetrics, AreReadBackFromTheLogAndReplaceNoStandardKey) {
  StepFinished step = preference_step();
  step.result.loss_scale = 2;
  step.result.allocator_retries = 1;
  step.result.metrics.emplace_back("lr", 7);
  const LoggedEvent logged(jsonl_line(step, "run"));
  EXPECT_EQ(named_metrics_in(logged.fields),
            (NamedMetrics{{"model_lr", 7}, {"reward_accuracy", 0.75}, {"reward_margin", 0.12}}));
  EXPECT_EQ(logged.number("lr"), 1e-6);
  EXPECT_EQ(logged.tokens(), 900);

  const Score score{.loss = 1, .accuracy = 0.5, .metrics = {{"reward_margin", 3}}};
  const LoggedEvent evaluated(jsonl_line(Evaluated{1, {score, {{.score = score}}, true}}, "run"));
  EXPECT_EQ(named_metrics_in(evaluated.fields), score.metrics);
  EXPECT_EQ(named_metrics_in(evaluated.sources().at(0)), score.metrics);
}

}  // namespace
}  // namespace braid::runtime
