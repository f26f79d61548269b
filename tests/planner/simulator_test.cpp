#include "planner/planning.h"

namespace braid::planner {
namespace {

TEST_F(Planning, APipelineTakesItsWorkPlusItsBubble) {
  for (const int batch : {2, 8, 200}) {
    set_batch(batch);
    const TimeUse time = price(workload_, ideal(4), even({.pipeline = 4})).time;
    EXPECT_NEAR(time.total(), (batch + 4 - 1) * 2 * 3, 1e-6);
    EXPECT_NEAR(time.parts[TimeUse::pipeline], 3 * 2 * 3, 1e-6);
  }
}

TEST_F(Planning, InterleavingDividesTheBubble) {
  for (const int batch : {4, 8, 200}) {
    set_batch(batch);
    const parallel::Plan plan{
        .pipeline = 4, .schedule = parallel::Schedule::interleaved, .virtual_stages = 2};
    EXPECT_NEAR(seconds(plan, ideal(4)), (batch + 3 / 2.0) * 2 * 3, 1e-6);
  }
}

TEST_F(Planning, ALongRingOfInterleavedStagesWaitsOnlyToFillAndDrain) {
  spec_ = cli::spec_for(
      {.family = "llama", .layers = 32, .hidden = 64, .heads = 2, .kv_heads = 2, .vocab = 100, .sequence = 8},
      Precision::fp32, cli::Hardware::cpu);
  set_batch(64);
  for (const int rounds : {2, 4}) {
    const parallel::Plan plan{
        .pipeline = 8, .schedule = parallel::Schedule::interleaved, .virtual_stages = rounds};
    EXPECT_NEAR(seconds(plan, ideal(8)), (64 + 7.0 / rounds) * 4 * 3, 1e-6);
  }
}

TEST_F(Planning, DeferredWeightGradientsFillPartOfTheBubble) {
  const Profile profile = ideal(4);
  const double weights = block_seconds(workload_, profile, {.devices = {0}}, 1)[1].compute.weights;
  ASSERT_NEAR(weights, 0.9, 0.1);
  for (const int batch : {8, 200}) {
    set_batch(batch);
    // Each stage before the last waits for one forward and one backward pass, less twice what is deferred.
    EXPECT_NEAR(seconds({.pipeline = 4, .schedule = parallel::Schedule::zero_bubble}, profile),
                2 * (batch * 3 + 3 * (3 - 2 * weights)), 1e-6);
  }
}

TEST_F(Planning, ShardingWithinNodesSendsTheGradientBetweenThemOnce) {
  const Profile profile = ideal(2, {0, 1e3}, 4);
  const double whole_model = 4.0 * static_cast<double>(spec().parameter_count()) / 1e3;
  const parallel::Plan grouped{.data = 8, .zero = 3, .zero_group = 4};
  EXPECT_NEAR(seconds(grouped, profile) / whole_model, 1, 0.01);
  EXPECT_GT(seconds({.data = 8, .zero = 3}, profile) / whole_model, 8);
  EXPECT_NEAR(memory(grouped).optimizer, 2 * memory({.data = 8, .zero = 3}).optimizer, mebibyte);
}

TEST_F(Planning, ThePlannerTakesTheOptionsThatHelp) {
  const auto best = [&](const Profile& profile, const parallel::PlanConstraints& constraints) {
    return Planner(workload_, profile, constraints).candidates(1).front();
  };
  set_batch(8);
  EXPECT_NE(best(ideal(4), {.pipeline = 4}).plan.schedule, parallel::Schedule::one_f_one_b);
  EXPECT_EQ(best(ideal(4), {.pipeline = 4, .schedule = parallel::Schedule::one_f_one_b}).plan.schedule,
            parallel::Schedule::one_f_one_b);
  EXPECT_EQ(best(ideal(2, {0, 1e8}, 4), {.data = 8, .zero = 3}).plan.zero_group, 4);

  const parallel::Plan divided{.tensor = 4, .micro_batch = 8, .sequence_parallel = true};
  parallel::Plan low_memory = divided;
  low_memory.selective_recompute = true;
  EXPECT_EQ(best(ideal(4), {.tensor = 4, .micro_batch = 8}).plan.activation_memory(),
            ActivationMemoryOptions());
  EXPECT_EQ(best(ideal(4), {.tensor = 4, .micro_batch = 8, .memory_limit = memory(low_memory).total()}).plan,
            even(low_memory));
}

TEST_F(Planning, ANetworkHidesBehindComputeButSharedMemoryDoesNot) {
  set_batch(2);
  // There are ten buckets to reduce, in two hops each, and at the end ranks agree twice, in one hop each. The
  // embedding's bucket follows the first layer's at once, with nothing between.
  EXPECT_NEAR(seconds({.data = 2}, ideal(2, {0.25, 1e30})), 8 * 3 + 2 * 0.5 + 0.5, 1e-6);
  Profile one_node = on_cores(ideal(1, {}, 2), 2);
  one_node.nodes.front().inside.latency = 0.25;
  EXPECT_NEAR(seconds({.data = 2}, one_node), 8 * 3 + 10 * 0.5 + 0.5, 1e-6);
}

TEST_F(Planning, RanksThatShareCoresFillEachOthersBubbles) {
  set_batch(4);
  EXPECT_NEAR(seconds({.data = 4}, on_cores(ideal(1, {}, 4), 2)), 2 * 8 * 3, 1e-6);
  EXPECT_NEAR(seconds({.pipeline = 4}, on_cores(ideal(1, {}, 4), 1)), 4 * 8 * 3, 1e-6);
}

TEST_F(Planning, GroupsThatLeaveANodeShareItsNetwork) {
  set_batch(2);
  const LinkSpeed slow{0, 1e3};
  const parallel::Plan side_by_side{
      .data = 2, .pipeline = 2, .placement = parallel::RankPlacement::pipeline_first};
  const double whole_model = 4.0 * static_cast<double>(spec().parameter_count()) / slow.bytes_per_second;
  // Each stage has half the gradients, but both send through the one link, as do both tensor ranks.
  EXPECT_NEAR(seconds(side_by_side, ideal(2, slow, 2)) / whole_model, 1, 0.01);
  EXPECT_NEAR(seconds({.data = 2, .tensor = 2}, ideal(2, slow, 2)) / whole_model, 1, 0.01);
}

TEST_F(Planning, ATimelineNamesEachActionAndEndsWithTheStep) {
  set_batch(3);
  const parallel::Plan plan = even({.pipeline = 2});
  const std::vector<Timeline> timelines = step_timelines(workload_, ideal(2), plan);
  const auto span = std::ranges::find(timelines.at(0).spans, "forward layer.3 micro-batch 1", &Span::name);
  ASSERT_NE(span, timelines[0].spans.end());
  EXPECT_NEAR(span->start, 7, 1e-6);
  EXPECT_NEAR(timelines[0].spans.back().start, seconds(plan, ideal(2)), 1e-6);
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

TEST_F(Planning, FrozenWeightsTakeOnlyTheirOwnBytesAndOnlyZero3DividesThem) {
  freeze({"layer.[1-7].*"});
  const int64_t whole = 4 * spec().parameter_count();
  const int64_t trained = 4 * spec().trained_parameter_count();
  const MemoryUse plain = memory({.data = 4});
  EXPECT_NEAR(plain.weights, whole, mebibyte);
  EXPECT_NEAR(plain.gradients + plain.optimizer, 3 * trained, mebibyte);
  EXPECT_NEAR(memory({.data = 4, .zero = 2}).weights, whole, mebibyte);
  EXPECT_LE(memory({.data = 4, .zero = 3}).weights, whole / 2);

  const parallel::Plan from = even({.data = 4, .zero = 2});
  const parallel::Plan to = even({.data = 4, .zero = 3});
  EXPECT_NEAR(state_bytes(workload_, {spec(), from}, 0), whole - 0.25 * static_cast<double>(trained),
              mebibyte);
  EXPECT_GT(switch_memory(workload_, ideal(4), from, to).tensors(), whole - trained);
}

TEST_F(Planning, OnlyTrainedWeightsCrossTheNetworkBelowZero3) {
  freeze({"layer.[1-7].*"});
  set_batch(2);
  const Profile profile = ideal(2, {0, 1e2});
  const double trained = 4.0 * static_cast<double>(spec().trained_parameter_count()) / 1e2;
  EXPECT_NEAR(seconds({.data = 2}, profile) / trained, 1, 0.01);
  EXPECT_NEAR(seconds({.data = 2, .zero = 1}, profile) / trained, 1, 0.01);
  EXPECT_GT(seconds({.data = 2, .zero = 3}, profile) / trained, 7);
}

TEST_F(Planning, FrozenLayersSkipWeightGradientsAndLeadingOnesAllOfBackward) {
  Profile profile = ideal(1);
  profile.devices.front().blocks.clear();
  const BlockSeconds layer = block_seconds(workload_, profile, {.devices = {0}}, 1)[1];
  const double full = seconds({}, profile);
  const int64_t activations = memory({}).activations;
  freeze({"layer.[0-5].*"});
  EXPECT_NEAR(full - seconds({}, profile), 32 * 6 * layer.compute.weights, full / 100);
  freeze({"embedding.*", "layer.[0-5].*"});
  EXPECT_NEAR(full - seconds({}, profile), 32 * 6 * layer.backward(), full / 100);
  EXPECT_NEAR(seconds({.recompute = 1}, profile) - seconds({}, profile), 32 * 2 * layer.forward(),
              full / 100);
  EXPECT_LT(memory({}).activations, activations / 2);
}

TEST_F(Planning, RecomputeTradesTimeForActivations) {
  EXPECT_LT(memory({.recompute = 1}).activations, memory({}).activations / 3);
  EXPECT_NEAR(seconds({.recompute = 1}, ideal(1)) / seconds({}, ideal(1)), 4.0 / 3, 1e-9);
}

}  // namespace
}  // namespace braid::planner
