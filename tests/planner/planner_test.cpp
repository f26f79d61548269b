#include "helpers.h"
#include "models/families.h"
#include "parallel/model.h"
#include "parallel/verifier.h"
#include "planner/search.h"
#include "planner/simulator.h"
#include "support/units.h"

namespace braid {
namespace {

class Planning : public testing::Test {
 protected:
  const ModelSpec& spec() const { return model_->spec(); }
  Planner planner(Pins pins, int ranks, int64_t limit = 1000 * gibibyte) const {
    return {spec(), workload_, std::move(pins), ranks, limit};
  }

  Plan even(Plan plan) const {
    plan.stage_blocks = even_stage_blocks(spec(), plan.pipeline);
    return plan;
  }

  MemoryUse memory(const Plan& plan) const { return step_memory(Layout(spec(), even(plan)), workload_); }
  double seconds(const Plan& plan, const Profile& profile) const {
    return step_seconds(Layout(spec(), even(plan)), workload_, profile);
  }

  // Layers take 1 s forward and 2 s backward for each sample, links are as given, and nothing else costs.
  static Profile ideal(Link link = {}) {
    Profile profile{.memory_bytes_per_second = 1e30, .update_seconds_per_element = 0};
    profile.blocks = {{"embedding", {}}, {"layer", {{}, {1, 2}}}, {"head", {}}};
    for (int kind = 0; kind < 4; ++kind) {
      for (const int size : {2, 4}) {
        for (const int stride : {1, 2}) {
          profile.links[{static_cast<CollectiveKind>(kind), size, stride}] = link;
        }
      }
    }
    return profile;
  }

  std::unique_ptr<Model> model_ = build_model({.family = "llama",
                                               .layers = 8,
                                               .hidden = 1024,
                                               .heads = 8,
                                               .kv_heads = 4,
                                               .vocab = 1000,
                                               .sequence = 512},
                                              Precision::fp32);
  Workload workload_{.batch = 32, .moments = 2, .process_bytes = 100 * mebibyte};
};

TEST_F(Planning, APipelineTakesItsWorkPlusItsBubble) {
  for (const int batch : {2, 8, 200}) {
    workload_.batch = batch;
    EXPECT_NEAR(seconds({.pipeline = 4}, ideal()), (batch + 4 - 1) * 2 * 3, 1e-6);
  }
}

TEST_F(Planning, ANetworkHidesBehindComputeButSharedMemoryDoesNot) {
  workload_.batch = 2;
  // There are ten buckets to reduce. The embedding's follows the first layer's at once, with nothing between.
  EXPECT_NEAR(seconds({.data = 2}, ideal({.latency = 0.5, .uses_cores = false})), 8 * 3 + 2 * 0.5, 1e-6);
  EXPECT_NEAR(seconds({.data = 2}, ideal({.latency = 0.5, .uses_cores = true})), 8 * 3 + 10 * 0.5, 1e-6);
}

TEST_F(Planning, ASlowLinkChangesThePick) {
  EXPECT_EQ(planner({.tensor = 1}, 2).candidates(ideal()).front().plan.data, 2);
  EXPECT_EQ(planner({.tensor = 1}, 2)
                .candidates(ideal({.seconds_per_byte = 1e-6, .uses_cores = false}))
                .front()
                .plan.pipeline,
            2);
}

TEST_F(Planning, EachZeroStageShardsOneMoreKindOfMemory) {
  const int64_t whole = 4 * spec().parameter_count();
  const int64_t two_layers = whole / 4;
  const MemoryUse plain = memory({.data = 4});
  EXPECT_NEAR(plain.weights + plain.gradients + plain.optimizer, 4 * whole, mebibyte);
  EXPECT_NEAR(memory({.data = 4, .zero = 1}).optimizer, plain.optimizer / 4.0, mebibyte);
  EXPECT_LE(memory({.data = 4, .zero = 2}).gradients, whole / 4 + two_layers);
  EXPECT_LE(memory({.data = 4, .zero = 3}).weights, whole / 4 + two_layers);
}

TEST_F(Planning, RecomputeTradesTimeForActivations) {
  EXPECT_LT(memory({.recompute = 1}).activations, memory({}).activations / 3);
  EXPECT_NEAR(seconds({.recompute = 1}, ideal()) / seconds({}, ideal()), 4.0 / 3, 1e-9);
}

TEST_F(Planning, EveryCandidateKeepsThePinsFitsAndVerifies) {
  const std::vector<Candidate> candidates =
      planner({.zero = 2, .memory_limit = 700 * mebibyte}, 6).candidates({});
  EXPECT_GT(candidates.size(), 10);
  EXPECT_TRUE(std::ranges::is_sorted(candidates, {}, &Candidate::seconds));
  for (const auto& [plan, seconds, use] : candidates) {
    EXPECT_EQ(plan.ranks(), 6);
    EXPECT_EQ(plan.zero, 2);
    EXPECT_LE(use.total(), 700 * mebibyte);
    const Layout layout(spec(), plan);
    EXPECT_NO_THROW(verify_program(layout, compile(layout, plan.micro_batch_count(32), Purpose::train), 32));
  }
}

TEST_F(Planning, PinningEveryKeyLeavesOnePlanWithEvenCuts) {
  const auto candidates =
      planner({.data = 1, .tensor = 1, .pipeline = 3, .zero = 0, .micro_batch = 2, .recompute = 0}, 3)
          .candidates({});
  ASSERT_EQ(candidates.size(), 1);
  EXPECT_EQ(candidates[0].plan.stage_blocks, (std::vector{4, 3, 3}));
}

TEST_F(Planning, TheStartLeavesRoomAndASwitchMustRepayItself) {
  const Planner limited = planner({}, 4, 2 * gibibyte);
  const std::vector<Candidate> candidates = limited.candidates({});
  EXPECT_LE(limited.safe_start(candidates).memory.total(), 3 * gibibyte / 2);

  const Candidate current{even({.data = 4}), 1.0, {}};
  const Profile slow_link = ideal({.latency = 10});
  EXPECT_TRUE(limited.repays_switch(current, {even({.tensor = 4}), 0.5, {}}, 100, slow_link));
  EXPECT_FALSE(limited.repays_switch(current, {even({.tensor = 4}), 0.5, {}}, 10, slow_link));
  EXPECT_FALSE(limited.repays_switch(current, {even({.tensor = 4}), 0.999, {}}, 1000000, slow_link));
}

TEST_F(Planning, APlanIsOutOfReachIfTheSwitchToItDoesNotFit) {
  const Plan from{.pipeline = 2, .stage_blocks = {5, 5}};
  const Candidate to{even({.tensor = 2}), 1, {}};
  const int64_t peak = switch_memory(Layout(spec(), from), Layout(spec(), to.plan), workload_);
  EXPECT_TRUE(planner({}, 2, peak).fastest_reachable(from, {to}));
  EXPECT_FALSE(planner({}, 2, peak - 1).fastest_reachable(from, {to}));
}

TEST_F(Planning, WhenNothingFitsItSaysWhatIsShort) {
  EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits, {"200.0 MiB", "short", "leanest", "optimizer"},
                         [&] { planner({.memory_limit = 200 * mebibyte}, 2).candidates({}); }));
}

TEST_F(Planning, TheRunningPlanIsAlwaysACandidate) {
  const Plan running = even({.tensor = 2});
  EXPECT_EQ(planner({}, 2, mebibyte).candidates({}, running).at(0).plan, running);
}

TEST_F(Planning, ImpossiblePinsNameTheirCause) {
  const auto refused = [&](const Pins& pins, int ranks, std::initializer_list<std::string> words) {
    return fails_with(ExitStatus::bad_input, words, [&] { planner(pins, ranks); });
  };
  EXPECT_TRUE(refused({.tensor = 5}, 5, {"parallel.tensor is 5", "4 key/value heads; use 4 or fewer"}));
  EXPECT_TRUE(refused({.pipeline = 11}, 11, {"parallel.pipeline is 11", "10 blocks"}));
  EXPECT_TRUE(refused({.data = 2}, 3, {"parallel.data is 2", "3 ranks"}));
  EXPECT_TRUE(refused({.data = 1, .pipeline = 1}, 5, {"5 ranks", "heads"}));
  EXPECT_TRUE(refused({.stage_blocks = {{4, 4}}}, 2, {"stage_blocks", "10 blocks"}));
}

TEST(Cuts, BalanceTheDearestStage) {
  EXPECT_EQ(balanced_stage_blocks({1, 1, 1, 1, 4}, 2), (std::vector{4, 1}));
  EXPECT_EQ(balanced_stage_blocks({6, 2, 2, 2, 3, 3}, 3), (std::vector{1, 3, 2}));
  EXPECT_EQ(balanced_stage_blocks({0, 0, 9}, 3), (std::vector{1, 1, 1}));
}

TEST(Pins, ASwitchInheritsAllButTheDegreesThatItReplaces) {
  const Pins earlier{.data = 2, .tensor = 2, .zero = 1, .micro_batch = 3};
  const Pins new_degrees = Pins{.pipeline = 4}.over(earlier);
  EXPECT_FALSE(new_degrees.data);
  EXPECT_EQ(new_degrees.micro_batch, 3);
  const Pins new_zero = Pins{.zero = 3}.over(earlier);
  EXPECT_EQ(new_zero.tensor, 2);
  EXPECT_EQ(new_zero.zero, 3);
}

}  // namespace
}  // namespace braid
