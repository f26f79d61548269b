#include <nlohmann/json.hpp>
#include <numeric>

#include "parallel/plan/verifier.h"
#include "planner/cost/device_catalog.h"
#include "planner/json.h"
#include "planner/plan_policy.h"
#include "planner/planning.h"
#include "planner/profiling.h"
#include "planner/search/cuts.h"

namespace braid::planner {
namespace {

parallel::Plan best(const Planner& planner) { return planner.candidates(1).front().plan; }

TEST(DeviceCatalog, KnowsEachCardByItsDriversName) {
  for (const auto& [driver, entry] : {std::pair("NVIDIA H100 80GB HBM3", "H100"),
                                      {"NVIDIA H100 PCIe", "H100-PCIe"},
                                      {"NVIDIA H100 NVL", "H100-NVL"},
                                      {"NVIDIA H200 NVL", "H200-NVL"},
                                      {"NVIDIA A100-SXM4-80GB", "A100-80"},
                                      {"NVIDIA A100-PCIE-40GB", "A100-PCIe-40"},
                                      {"NVIDIA A100 80GB PCIe", "A100-PCIe-80"},
                                      {"NVIDIA L40S", "L40S"},
                                      {"NVIDIA A40", "A40"},
                                      {"NVIDIA A10G", "A10G"},
                                      {"NVIDIA B200", "B200"}}) {
    const DeviceDataSheet* found = find_device(driver);
    EXPECT_EQ(found != nullptr ? found->name : "", entry);
  }
}

TEST(DeviceCatalog, EstimatesCardsAsTheirDataSheetsHaveThem) {
  for (const auto& [name, properties] : {std::pair("NVIDIA A100-SXM4-80GB", GpuProperties{80, 108, 1410e6}),
                                         {"Tesla T4", {75, 40, 1590e6}},
                                         {"NVIDIA L40S", {89, 142, 2520e6}},
                                         {"NVIDIA GeForce RTX 4090", {89, 128, 2520e6}},
                                         {"NVIDIA H100 80GB HBM3", {90, 132, 1980e6}}}) {
    const DeviceDataSheet estimate = estimate_device(name, properties);
    EXPECT_NEAR(estimate.narrow_flops / find_device(name)->narrow_flops, 1, 0.1) << name;
    EXPECT_NEAR(estimate.fp32_flops / find_device(name)->fp32_flops, 1, 0.1) << name;
  }
}

TEST_F(Planning, ASlowLinkChangesThePick) {
  EXPECT_EQ(best({workload_, ideal(2), {.tensor = 1}}).data, 2);
  EXPECT_EQ(best({workload_, ideal(2, {0, 1e6}), {.tensor = 1}}).pipeline, 2);
}

TEST_F(Planning, ReplicasAndStagesGetWorkInProportionToTheirSpeed) {
  set_batch(30);
  const Profile uneven = ideal(2).with_slowdowns({1, 2});
  EXPECT_EQ(best({workload_, uneven, {.data = 2}}).replica_batches, (std::vector<int64_t>{20, 10}));
  const parallel::Plan staged = best({workload_, ideal(2).with_slowdowns({1, 3}), {.pipeline = 2}});
  EXPECT_EQ(staged.stage_blocks.at(parallel::Mesh(staged).place_of(1).stage), 2 + 1);
}

TEST_F(Planning, ASnapshotIsARanksShareOfTheStateAndWinsOnlyNearTies) {
  const parallel::Plan fast = even({.data = 2, .zero = 0, .micro_batch = 1});
  const int64_t share = spec().parameter_count() * 3 * 4 / 2;
  EXPECT_NEAR(largest_snapshot(workload_, fast), share, 1e4);
  const Planner planner(workload_, ideal(2), {.memory_limit = memory(fast).total() + share / 2});
  EXPECT_FALSE(with_snapshot(planner, planner.price(fast)).fits());

  const PlanPolicy saving(/*wants_snapshot=*/true, std::nullopt);
  for (const Contender& contender : saving.contenders(planner, fast)) {
    EXPECT_EQ(contender.handicap, with_snapshot(planner, contender.candidate).fits() ? 1 : 1.05);
  }
  const Candidate chosen = planner.price(saving.choose_fastest(planner, /*is_profile_measured=*/true).plan);
  EXPECT_TRUE(with_snapshot(planner, chosen).fits());
  EXPECT_LE(chosen.seconds(), 1.05 * planner.candidates(1).front().seconds());
}

TEST_F(Planning, ASmallDeviceGetsFewerLayers) {
  Profile mixed = ideal(2).with_slowdowns({1, 1.0001});
  mixed.devices.back().memory_bytes = 500 * mebibyte;
  const Candidate pick = Planner(workload_, mixed, {.pipeline = 2}).candidates(1).front();
  EXPECT_LT(pick.plan.stage_blocks.at(parallel::Mesh(pick.plan).place_of(1).stage), 4);
  EXPECT_EQ(pick.fullest.limit, 500 * mebibyte);
}

TEST_F(Planning, TensorGroupsStayInsideNodesOfUnequalSizes) {
  for (const std::vector<int>& sizes : {std::vector{1, 4}, {3, 2, 3, 2}, {2, 4, 2, 4}}) {
    Profile profile = ideal(static_cast<int>(sizes.size()), {0, 1e5});
    profile.ranks.clear();
    for (int node = 0; node < std::ssize(sizes); ++node) {
      profile.ranks.insert(profile.ranks.end(), sizes[node], {0, node});
    }
    set_batch(1);
    const parallel::Plan plan =
        best({workload_, profile, {.data = 1, .pipeline = static_cast<int>(sizes.size())}});
    const parallel::Mesh mesh(plan);
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      const std::vector<int> group = mesh.group(parallel::Axis::tensor, {stage});
      for (const int rank : group) {
        EXPECT_EQ(profile.ranks[rank].node, profile.ranks[group.front()].node) << to_string(plan);
      }
    }
  }
}

TEST_F(Planning, EveryCandidateKeepsTheConstraintsFitsAndVerifies) {
  const auto candidates =
      Planner(workload_, ideal(6), {.zero = 2, .memory_limit = 700 * mebibyte}).candidates(100);
  EXPECT_GT(candidates.size(), 5);
  EXPECT_TRUE(std::ranges::is_sorted(candidates, {}, &Candidate::seconds));
  for (const Candidate& candidate : candidates) {
    EXPECT_EQ(candidate.plan.ranks(), 6);
    EXPECT_EQ(candidate.plan.zero, 2);
    EXPECT_LE(candidate.memory.total(), 700 * mebibyte);
    const parallel::Layout layout(spec(), candidate.plan);
    EXPECT_NO_THROW(parallel::verify_program(
        layout, parallel::compile(layout, candidate.plan.micro_batch_count(32), parallel::Purpose::train),
        32));
  }
}

TEST_F(Planning, PinningEveryKeyLeavesOnePlanWithEvenCuts) {
  const parallel::PlanConstraints constraints{
      .data = 1, .tensor = 1, .pipeline = 3, .zero = 0, .micro_batch = 2, .recompute = 0};
  const auto candidates = Planner(workload_, ideal(3).with_slowdowns({9, 1, 1}), constraints).candidates(5);
  ASSERT_EQ(candidates.size(), 1);
  EXPECT_EQ(candidates[0].plan, (parallel::Plan{.pipeline = 3, .micro_batch = 2, .stage_blocks = {4, 3, 3}}));
}

TEST_F(Planning, ARunIdlesARankOnlyIfNoPlanOnAllOfThemFits) {
  const Profile eleven = ideal(11, {0, 1e3});
  EXPECT_EQ(best({workload_, eleven, {}}).ranks(), 11);
  EXPECT_EQ(best({workload_, eleven, {}, Planner::Mode::advise}).ranks(), 1);
  // Eleven ranks can only be replicas, each with the whole state under ZeRO-0.
  const parallel::Plan on_ten = best({workload_, eleven, {.zero = 0, .memory_limit = gibibyte}});
  EXPECT_EQ(on_ten.ranks(), 10);
  EXPECT_EQ(best({workload_, eleven, parallel::PlanConstraints::exactly(on_ten)}), on_ten);
}

TEST_F(Planning, CostBudgetAndDeadlineChooseHowManyNodesToRent) {
  Profile priced = ideal(8, {0.01, 1e30});
  for (NodeProfile& node : priced.nodes) {
    node.price_per_hour = 3600;
  }
  const auto rented = [&](const Goal& goal) {
    return best({workload_, priced, {.tensor = 1}, Planner::Mode::advise, goal}).ranks();
  };
  EXPECT_EQ(rented({}), 8);
  EXPECT_EQ(rented({.least_cost = true}), 1);
  EXPECT_EQ(rented({.least_cost = true, .deadline_seconds = 32 * 24 / 4 + 5}), 4);
  EXPECT_EQ(rented({.budget = 32 * 24 + 0.5}), 2);
  for (int node = 0; node < 4; ++node) {
    priced.nodes[node].price_per_hour = 0;
  }
  EXPECT_EQ(rented({.least_cost = true}), 4);
}

TEST_F(Planning, TheStartLeavesRoom) {
  const Planner limited(workload_, ideal(4, {0, 1e7}), {.memory_limit = gibibyte});
  EXPECT_LE(safe_start(limited).memory.total(), 3 * gibibyte / 4);
}

TEST_F(Planning, APlanIsOutOfReachIfTheSwitchToItDoesNotFit) {
  const parallel::Plan from{.pipeline = 2, .stage_blocks = {5, 5}};
  const Candidate to{even({.tensor = 2})};
  const int64_t peak = switch_memory(workload_, ideal(2), from, to.plan).total();
  EXPECT_TRUE(is_reachable({workload_, ideal(2), {.memory_limit = peak}}, from, to.plan));
  EXPECT_FALSE(is_reachable({workload_, ideal(2), {.memory_limit = peak - 1}}, from, to.plan));
}

TEST_F(Planning, AMeasuredStepCorrectsWhatItDependsOn) {
  const parallel::Plan plan = even({.data = 2});
  for (const double rate : {1e3, 1e30}) {
    Profile profile = ideal(2, {0, rate});
    const double real = 1.5 * seconds(plan, profile);
    match_measured_step(profile, {1, 1}, workload_, plan, real);
    EXPECT_NEAR(seconds(plan, profile) / real, 1, 1e-3);
    EXPECT_NEAR(profile.devices[0].slowdown, rate < 1e6 ? 1 : 1.5, 0.01);
  }
}

TEST_F(Planning, WhenNothingFitsItSaysWhatIsShortAndWhatWouldHelp) {
  EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits,
                         {"300.0 MiB", "short", "lowest-memory plan", "optimizer", "16 ranks like these"},
                         [&] { best({workload_, ideal(2), {.memory_limit = 300 * mebibyte}}); }));
}

TEST_F(Planning, DegreesThatFitOnlyWithTheLossInPartsAreSearched) {
  const auto large_vocabulary = cli::spec_for({.family = "llama",
                                               .layers = 2,
                                               .hidden = 64,
                                               .heads = 2,
                                               .kv_heads = 2,
                                               .vocab = 50000,
                                               .sequence = 4096},
                                              Precision::fp32, cli::Hardware::cpu);
  const Workload workload(*large_vocabulary, 2, 2);
  const parallel::PlanConstraints constraints{.memory_limit = 480 * mebibyte, .selective_recompute = true};
  const std::vector<Candidate> candidates = Planner(workload, ideal(2), constraints).candidates(10);
  EXPECT_TRUE(std::ranges::any_of(candidates, [](const Candidate& each) { return each.plan.data == 2; }));
}

TEST_F(Planning, ImpossibleConstraintsNameTheirCause) {
  const auto refused = [&](const parallel::PlanConstraints& constraints, int ranks,
                           std::initializer_list<std::string> words) {
    return fails_with(ExitStatus::bad_input, words, [&] { Planner(workload_, ideal(ranks), constraints); });
  };
  EXPECT_TRUE(refused({.tensor = 5}, 5, {"parallel.tensor is 5", "4 key/value heads; use 4 or fewer"}));
  EXPECT_TRUE(refused({.pipeline = 11}, 11, {"parallel.pipeline is 11", "10 blocks"}));
  EXPECT_TRUE(refused({.data = 2}, 3, {"parallel.data is 2", "3 ranks"}));
  EXPECT_TRUE(refused({.data = 1, .pipeline = 1}, 5, {"5 ranks", "heads"}));
  EXPECT_TRUE(refused({.stage_tensor = {{5, 1}}}, 6, {"stage_tensor is [5, 1]", "4 or fewer"}));
  EXPECT_TRUE(refused({.stage_tensor = {{2, 1}}}, 4, {"stage_tensor is [2, 1]", "4 ranks", "the sum"}));
  EXPECT_TRUE(refused({.tensor = 1, .stage_tensor = {{2, 1}}}, 3, {"parallel.tensor is 1", "largest"}));
  EXPECT_TRUE(refused({.pipeline = 3, .stage_tensor = {{2, 1}}}, 3, {"stage_tensor", "3 stages"}));
  EXPECT_TRUE(refused({.stage_tensor = std::vector<int>()}, 3, {"stage_tensor", "one number for each"}));
  EXPECT_TRUE(refused({.stage_blocks = {{4, 4}}}, 2, {"stage_blocks", "10 blocks"}));
  EXPECT_TRUE(refused({.stage_recompute = {{1, 1}}}, 2, {"stage_recompute", "give both"}));
  EXPECT_TRUE(refused({.stage_blocks = {{2, 8}}, .stage_recompute = {{2, 0}}}, 2, {"stage 0 has 1 layer"}));
  EXPECT_TRUE(
      refused({.recompute = 1, .stage_blocks = {{2, 8}}, .stage_recompute = {{1, 0}}}, 2, {"1 of 8 layers"}));
  EXPECT_TRUE(refused({.replica_batches = {{20, 11}}}, 2, {"replica_batches", "train.batch is 32"}));
  EXPECT_TRUE(refused({.rank_order = {{{2, 4}}}}, 3, {"names rank 3", "3 ranks"}));
  EXPECT_TRUE(refused({.data = 6, .zero_group = 4}, 8, {"zero_group is 4", "6 replicas"}));
}

TEST(DecisionReason, NamesTheFirstFewRanksWhoseSpeedHasChanged) {
  DecisionReason reason{.cause = DecisionCause::already_fastest, .speed_changes = {{1, 2}, {3, 1}}};
  EXPECT_EQ(to_string(reason),
            "rank 1 runs at 50% of its speed, rank 3 has recovered; staying on the fastest plan");
  reason.speed_changes.insert(reason.speed_changes.end(), {{4, 2}, {5, 2}});
  EXPECT_EQ(to_string(reason),
            "rank 1 runs at 50% of its speed, rank 3 has recovered, 2 more have changed; staying on the "
            "fastest plan");
}

TEST(Cuts, BalanceTheSlowestStage) {
  const auto balanced = [](const std::vector<double>& costs, int stages) {
    return balanced_cuts(static_cast<int>(costs.size()), stages,
                         [&](int, Range run) {
                           return std::accumulate(costs.begin() + run.begin, costs.begin() + run.end, 0.0);
                         })
        .counts;
  };
  EXPECT_EQ(balanced({1, 1, 1, 1, 4}, 2), (std::vector{4, 1}));
  EXPECT_EQ(balanced({6, 2, 2, 2, 3, 3}, 3), (std::vector{1, 3, 2}));
  EXPECT_EQ(balanced({0, 0, 9}, 3), (std::vector{1, 1, 1}));
}

TEST(PlanConstraints, ASwitchInheritsAllButTheDegreesThatItReplaces) {
  const parallel::PlanConstraints earlier{.data = 2, .tensor = 2, .zero = 1, .micro_batch = 3};
  const parallel::PlanConstraints new_degrees = parallel::PlanConstraints{.pipeline = 4}.over(earlier);
  EXPECT_FALSE(new_degrees.data);
  EXPECT_EQ(new_degrees.micro_batch, 3);
  const parallel::PlanConstraints new_zero = parallel::PlanConstraints{.zero = 3}.over(earlier);
  EXPECT_EQ(new_zero.tensor, 2);
  EXPECT_EQ(new_zero.zero, 3);
}

TEST(PlanConstraints, ASwitchInheritsNothingThatContradictsIt) {
  const parallel::PlanConstraints earlier{.recompute = 0.5,
                                          .stage_recompute = {{4, 0}},
                                          .schedule = parallel::Schedule::interleaved,
                                          .virtual_stages = 3};
  EXPECT_EQ(parallel::PlanConstraints{.zero = 1}.over(earlier).virtual_stages, 3);
  EXPECT_FALSE(
      parallel::PlanConstraints{.schedule = parallel::Schedule::zero_bubble}.over(earlier).virtual_stages);
  EXPECT_FALSE(parallel::PlanConstraints{.recompute = 1}.over(earlier).stage_recompute);
  EXPECT_FALSE((parallel::PlanConstraints{.stage_recompute = {{1, 1}}}.over(earlier).recompute));
}

TEST(PlanFields, KeepTheirStoredJsonAndTheirSummary) {
  const parallel::Plan plan{.data = 4,
                            .tensor = 2,
                            .pipeline = 2,
                            .zero = 1,
                            .micro_batch = 3,
                            .recompute = 0.5,
                            .stage_blocks = {6, 4},
                            .stage_recompute = {4, 0},
                            .replica_batches = {9, 8, 8, 7},
                            .placement = parallel::RankPlacement::pipeline_first,
                            .rank_order = {{8, 16}, {0, 8}},
                            .offload = true,
                            .schedule = parallel::Schedule::interleaved,
                            .virtual_stages = 2,
                            .zero_group = 2,
                            .sequence_parallel = true,
                            .selective_recompute = true};
  EXPECT_EQ(to_json(plan).dump(),
            R"({"data":4,"tensor":2,"pipeline":2,"zero":1,"micro_batch":3,"recompute":0.5,)"
            R"("schedule":"interleaved","stage_blocks":[6,4],"stage_recompute":[4,0],)"
            R"("replica_batches":[9,8,8,7],"placement":"tensor-pipeline-data","ranks":"8-15,0-7",)"
            R"("offload":true,"virtual_stages":2,"zero_group":2,"sequence_parallel":true,)"
            R"("selective_recompute":true})");
  EXPECT_EQ(plan_from(to_json(plan), {}), plan);
  EXPECT_EQ(to_json(parallel::Plan{.stage_blocks = {10}}).dump(),
            R"({"data":1,"tensor":1,"pipeline":1,"zero":0,"micro_batch":1,"recompute":0.0,)"
            R"("schedule":"1f1b","stage_blocks":[10]})");
  EXPECT_EQ(
      to_string(plan),
      "data 4 (samples 9+8+8+7) x tensor 2 x pipeline 2 (blocks 6+4), interleaved x2, sequence parallel, "
      "ZeRO-1 in groups of 2, micro-batch 3, recompute 50% (layers 4+0), selective recompute, "
      "optimizer offloaded, stages side by side, on ranks 8-15,0-7");
}

TEST_F(Planning, OffloadsTheOptimizerOnlyWhereThatPaysAndTheHostHasRoom) {
  Profile profile = ideal(1);
  DeviceProfile& gpu = profile.devices.front();
  gpu.spare_host_bytes = 10 * gibibyte;
  const auto best = [&](parallel::PlanConstraints constraints = {}) {
    constraints.selective_recompute = false;  // Which costs nothing on these ideal devices.
    return Planner(workload_, profile, constraints).candidates(1).front();
  };
  EXPECT_FALSE(best().plan.offload);

  const Candidate resident = best({.micro_batch = 1});
  const Candidate offloaded = best({.micro_batch = 1, .offload = true});
  EXPECT_EQ(offloaded.memory.offloaded, resident.memory.optimizer);
  EXPECT_LT(offloaded.memory.optimizer, resident.memory.optimizer / 10);
  EXPECT_NEAR(offloaded.seconds() - resident.seconds(), 2 * resident.memory.optimizer / gpu.rates.host_bytes,
              1e-6);

  // Without offloading, it would have to recompute, and with still less it would not fit at all.
  gpu.memory_bytes = resident.memory.total() - 50 * mebibyte;
  EXPECT_TRUE(best().plan.offload);
  EXPECT_GT(best({.offload = false}).seconds(), best().seconds());
  gpu.memory_bytes = offloaded.memory.total();
  EXPECT_TRUE(best().plan.offload);
  gpu.spare_host_bytes = mebibyte;
  EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits, {"no plan fits in memory"}, best));
  EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits, {"hosts' memory"}, [&] { best({.offload = true}); }));

  profile = on_cores(ideal(1), 1);
  EXPECT_FALSE(best({.offload = true}).plan.offload);
}

TEST_F(Planning, SuggestsOffloadingOnlyIfThePinnedPlanWouldThenFit) {
  Profile profile = ideal(1);
  const auto best = [&](const parallel::PlanConstraints& constraints) {
    return Planner(workload_, profile, constraints).candidates(1).front();
  };
  profile.devices.front().memory_bytes = best({.micro_batch = 1, .offload = true}).memory.total();
  const auto fails_saying = [&](int64_t micro_batch, const std::string& words) {
    return fails_with(ExitStatus::no_plan_fits, {words}, [&] { best({.micro_batch = micro_batch}); });
  };
  EXPECT_TRUE(fails_saying(1, "parallel.offload = true"));
  EXPECT_TRUE(fails_saying(workload_.batch(), "no plan fits in memory"));
  EXPECT_FALSE(fails_saying(workload_.batch(), "parallel.offload = true"));
}

}  // namespace
}  // namespace braid::planner
