// How the planner prices and chooses the expert and context degrees.
#include "planner/planning.h"

namespace braid::planner {
namespace {

class PlanningAxes : public Planning {
 protected:
  void use(const models::ModelConfig& model, int64_t batch) {
    spec_ = cli::spec_for(model, Precision::fp32, cli::Hardware::cpu);
    set_batch(batch);
  }

  void use_experts(int64_t batch) {
    models::ModelConfig model = model_;
    model.family = "mixtral";
    use(model, batch);
  }

  // Its times follow from rates, and so from the work that a rank has.
  static Profile by_rates(int nodes, LinkSpeed network) {
    Profile profile = ideal(nodes, network);
    profile.devices.front().blocks.clear();
    return profile;
  }

  parallel::Plan best(const Profile& profile, const parallel::PlanConstraints& constraints) const {
    return Planner(workload_, profile, constraints).candidates(1).front().plan;
  }
};

TEST_F(PlanningAxes, DividesTheExpertsWhereTheirGradientsCostMoreThanTheTokens) {
  const Profile slow = by_rates(4, {1e-4, 1e8});
  use_experts(4);
  EXPECT_EQ(best(slow, {.tensor = 1, .pipeline = 1}).expert, 4);
  use_experts(4096);
  EXPECT_EQ(best(slow, {.tensor = 1, .pipeline = 1}).expert, 1);
}

TEST_F(PlanningAxes, PricesTheMeasuredLoadsOfTheExperts) {
  use_experts(8);
  const Profile profile = by_rates(2, {0, 1e30});
  const parallel::Plan divided{.data = 2, .micro_batch = 4, .expert = 2};
  workload_.set_expert_loads({std::vector(8, 1.0)});
  const double balanced = seconds(divided, profile);
  EXPECT_NEAR(balanced / seconds({.data = 2, .micro_batch = 4}, profile), 1, 1e-6);
  // The second rank's experts take all the tokens, and they are most of the arithmetic.
  workload_.set_expert_loads({{0, 0, 0, 0, 1, 1, 2, 4}});
  EXPECT_EQ(workload_.expert_imbalance(2), 2);
  EXPECT_GT(seconds(divided, profile) / balanced, 1.7);
  EXPECT_LT(seconds(divided, profile) / balanced, 2);
}

TEST_F(PlanningAxes, ShardsExpertsOnlyAmongTheReplicasThatHoldThem) {
  use_experts(8);
  const auto moments = [&](int zero, int expert) {
    return static_cast<double>(memory({.data = 4, .zero = zero, .expert = expert}).optimizer);
  };
  EXPECT_NEAR(moments(1, 2) / moments(1, 1), 1, 1e-3);
  EXPECT_NEAR(moments(0, 4) / moments(0, 1), 0.28, 0.02);
}

TEST_F(PlanningAxes, AllowsForTheTokensOfReplicasThatHoldNoExperts) {
  use_experts(6);
  const auto activations = [&](int data) {
    return static_cast<double>(memory({.data = data, .expert = 2}).activations);
  };
  EXPECT_EQ(activations(4), activations(2));
  EXPECT_GT(activations(3), 1.2 * activations(2));
}

TEST_F(PlanningAxes, DividesTheSequenceOnlyIfMemoryNeedsIt) {
  use({.family = "llama",
       .layers = 2,
       .hidden = 128,
       .heads = 4,
       .kv_heads = 1,
       .vocab = 256,
       .sequence = 4096},
      2);
  const Profile profile = by_rates(2, {1e-4, 1e9});
  EXPECT_EQ(best(profile, {}).context, 1);
  parallel::PlanConstraints constraints{.memory_limit = 1, .context = 1};
  constraints.memory_limit =
      Planner(workload_, profile, constraints).lowest_memory().memory.total() - mebibyte;
  EXPECT_TRUE(Planner(workload_, profile, constraints).search(1).empty());
  constraints.context.reset();
  EXPECT_EQ(best(profile, constraints).context, 2);
}

TEST_F(PlanningAxes, RefusesDegreesThatTheModelOrTheRanksDoNotAllow) {
  const auto refuses = [&](const parallel::PlanConstraints& constraints, const std::string& words) {
    return fails_with(ExitStatus::bad_input, {words}, [&] { best(ideal(4), constraints); });
  };
  EXPECT_TRUE(refuses({.expert = 2}, "no mixture of experts"));
  EXPECT_TRUE(refuses({.context = 3}, "data x context x tensor x pipeline must equal"));
  use_experts(8);
  EXPECT_TRUE(refuses({.data = 2, .expert = 3}, "the plan has 2 replicas"));
  EXPECT_TRUE(refuses({.tensor = 2, .expert = 3}, "at most 2 replicas"));
  use(awkward_model("bert"), 8);
  EXPECT_TRUE(refuses({.context = 2}, "only the built-in decoders"));
}

TEST_F(PlanningAxes, AnAllToAllSharesEachNodesNetworkAmongItsRanks) {
  const Profile profile = ideal(2, {0, 1e9}, 4);
  const std::vector ranks{0, 1, 2, 3, 4, 5, 6, 7};
  // Each of a node's four ranks sends half of its 8 MB to the other node.
  EXPECT_NEAR(all_to_all_links(profile, ranks, 8).seconds(profile, {CollectiveKind::all_to_all, 8'000'000}),
              0.016, 1e-9);
  EXPECT_NEAR(all_to_all_links(profile, ranks, 4).seconds(profile, {CollectiveKind::all_to_all, 8'000'000}),
              0, 1e-9);
}

}  // namespace
}  // namespace braid::planner
