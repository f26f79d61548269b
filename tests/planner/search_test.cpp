// The search, over random models and clusters.
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "long_run.h"
#include "planner/alternatives.h"
#include "planner/cost/cluster.h"
#include "planner/json.h"
#include "planner/planning.h"
#include "planner/search/cuts.h"
#include "support/random.h"
#include "support/sanitizers.h"

namespace braid::planner {
namespace {

struct Case {
  // No size is over its bound.
  Case(int seed, int64_t layers, int64_t batch, int nodes, int devices, int groups, bool freezes = false)
      : key(seed), spec(random_spec(layers, freezes)), workload(*spec, pick("batch", batch), 2) {
    Cluster cluster;
    for (int64_t group = pick("groups", groups); group > 0; --group) {
      const RandomKey own = key.with(group);
      cluster.groups.push_back(
          {.device = device_catalog()[own.with("device").below(std::ssize(device_catalog()))],
           .count = static_cast<int>(1 + own.with("count").below(nodes)),
           .devices = static_cast<int>(1 + own.with("devices").below(devices)),
           .network = 1e8 * static_cast<double>(int64_t{1} << own.with("network").below(10))});
    }
    profile = profile_of(cluster, spec->precision);
  }

  int64_t pick(const char* name, int64_t most) const { return 1 + key.with(name).below(most); }

  std::shared_ptr<const ModelSpec> random_spec(int64_t layers, bool freezes) const {
    const int64_t heads = pick("heads", 16);
    models::ModelConfig model{.family = pick("family", 2) == 1 ? "gpt2" : "llama",
                              .layers = pick("layers", layers),
                              .hidden = heads * (int64_t{32} << pick("width", 4)),
                              .heads = heads,
                              .kv_heads = heads,
                              .vocab = pick("vocab", 60000),
                              .sequence = int64_t{128} << pick("sequence", 6)};
    if (freezes) {
      model.freeze = {"embedding.*", fmt::format("layer.[0-{}].*", pick("frozen", model.layers) - 1)};
    }
    if (freezes && pick("lora", 2) == 1) {
      model.freeze.clear();
      model.lora.emplace();
    }
    return cli::spec_for(model, pick("precision", 3) == 1 ? Precision::fp32 : Precision::bf16,
                         cli::Hardware::gpu);
  }

  RandomKey key;
  std::shared_ptr<const ModelSpec> spec;
  Workload workload;
  Profile profile;
};

struct Best {
  double seconds = std::numeric_limits<double>::infinity();
  parallel::Plan plan;
};

// Tries every count of recomputed layers in each stage from `counts.size()` on. It stops, and returns true,
// if the plan fits with none.
bool try_recompute(const Planner& planner, parallel::Plan& plan, std::vector<int> counts, Best& best) {
  if (std::ssize(counts) == plan.pipeline) {
    plan.recompute_by_stage(counts);
    const Candidate candidate = planner.price(plan);
    if (candidate.fits() && candidate.seconds() < best.seconds) {
      best = {candidate.seconds(), plan};
    }
    return candidate.fits() && plan.recompute == 0;
  }
  const Range layers = parallel::layers_among(plan.blocks_of(static_cast<int>(counts.size())),
                                              planner.workload().spec().block_count());
  for (counts.push_back(0); counts.back() <= layers.size(); ++counts.back()) {
    if (try_recompute(planner, plan, counts, best)) {
      return true;
    }
  }
  return false;
}

// Tries every ZeRO stage, placement, micro-batch size and cut.
void try_the_rest(const Planner& planner, parallel::Plan plan, Best& best) {
  for (int64_t choice = 0; choice < 8 * plan.largest_share(planner.workload().batch()); ++choice) {
    plan.zero = static_cast<int>(choice % 4);
    plan.placement = static_cast<parallel::RankPlacement>(choice / 4 % 2);
    plan.micro_batch = 1 + choice / 8;
    if ((plan.data == 1 && choice % 8 > 0) || (plan.pipeline == 1 && choice % 8 > 3)) {
      continue;
    }
    for (const std::vector<int>& cuts :
         all_cuts(planner.workload().spec().block_count(), plan.pipeline, 1000)) {
      plan.stage_blocks = cuts;
      try_recompute(planner, plan, {}, best);
    }
  }
}

// Every choice of a plan's ranks in every order, but for those that only swap a node's ranks, or nodes that
// are alike. On a uniform cluster, only stages of unequal degrees may need another order to stay inside
// nodes.
std::vector<std::vector<Range>> all_orders(const Profile& profile, const parallel::Plan& plan) {
  if (profile.devices.size() == 1 && plan.stage_tensor.empty()) {
    return {{}};
  }
  const int count = plan.ranks();
  std::vector<int> ranks(profile.ranks.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::set<std::vector<std::pair<int, int64_t>>> seen;
  std::vector<std::vector<Range>> orders;
  do {
    std::vector<std::pair<int, int64_t>> nodes;  // Each rank's device, and the first place of its node.
    for (int place = 0; place < count; ++place) {
      const auto [device, node] = profile.ranks[ranks[place]];
      nodes.emplace_back(device, std::ranges::find(ranks, node, [&](int rank) {
                                   return profile.ranks[rank].node;
                                 }) - ranks.begin());
    }
    if (seen.insert(nodes).second) {
      orders.push_back(parallel::runs_of({ranks.begin(), ranks.begin() + count}));
    }
  } while (std::ranges::next_permutation(ranks).found);
  return orders;
}

// On a mixed cluster, every way to divide the batch among the replicas.
std::vector<std::vector<int64_t>> all_shares(const Planner& planner, int replicas) {
  std::vector<std::vector<int64_t>> all{{}};
  if (planner.profile().devices.size() > 1 && replicas > 1) {
    for (const std::vector<int>& cuts :
         all_cuts(static_cast<int>(planner.workload().batch()) + replicas, replicas, 1000)) {
      std::ranges::transform(cuts, std::back_inserter(all.emplace_back()), [](int cut) { return cut - 1; });
    }
  }
  return all;
}

Best brute_force(const Planner& planner) {
  const ModelSpec& spec = planner.workload().spec();
  Best best;
  for (int ranks = 1; ranks <= planner.profile().rank_count(); ++ranks) {
    for (parallel::Plan plan : possible_degrees(spec, {}, ranks)) {
      for (const std::vector<Range>& order : all_orders(planner.profile(), plan)) {
        plan.rank_order = order;
        for (const std::vector<int64_t>& shares : all_shares(planner, plan.data)) {
          plan.replica_batches = shares;
          try_the_rest(planner, plan, best);
        }
      }
    }
  }
  return best;
}

// Returns the search's plan, if any fits. A case that `is_limited` has a limit which its fastest plan passes.
std::optional<parallel::Plan> expect_equal_to_brute_force(const Case& small, bool is_limited) {
  parallel::PlanConstraints constraints{.memory_limit = 1000 * gibibyte,
                                        .schedule = parallel::Schedule::one_f_one_b,
                                        .zero_group = 0,
                                        .sequence_parallel = false,
                                        .selective_recompute = false,
                                        .context = 1};
  const MemoryUse use =
      Planner(small.workload, small.profile, constraints, Planner::Mode::advise).candidates(1).front().memory;
  if (is_limited) {
    constraints.memory_limit = use.process + use.tensors() / 100 * (30 + small.pick("limit", 69));
  }
  const Planner planner(small.workload, small.profile, constraints, Planner::Mode::advise);
  const std::vector<Candidate> found = planner.search(1);
  const auto [expected, expected_plan] = brute_force(planner);
  EXPECT_EQ(found.empty(), std::isinf(expected));
  if (found.empty()) {
    return std::nullopt;
  }
  EXPECT_NEAR(found.front().seconds() / expected, 1, 1e-8)
      << to_string(found.front().plan) << "\nis not " << to_string(expected_plan);
  const Planner free(small.workload, small.profile, {.memory_limit = constraints.memory_limit},
                     Planner::Mode::advise);
  EXPECT_LE(free.candidates(1).front().seconds(), found.front().seconds());
  return found.front().plan;
}

TEST(Search, EqualsBruteForceInSmallCases) {
  int recomputing = 0;
  for (int seed = 0; seed < 160; seed += is_long_run() ? 1 : 5) {
    SCOPED_TRACE(seed);
    const auto plan =
        expect_equal_to_brute_force(Case(seed, 5, 12, 3, 2, 1, /*freezes=*/seed >= 120), seed % 2 == 1);
    recomputing += plan && plan->recompute > 0 ? 1 : 0;
  }
  EXPECT_GT(recomputing, is_long_run() ? 3 : 0);
}

TEST(Search, EqualsBruteForceOnSmallMixedClusters) {
  int reordered = 0;
  int uneven = 0;
  for (int seed = 0, cases = 0; cases < (is_long_run() ? 120 : 12); ++seed) {
    SCOPED_TRACE(seed);
    const Case small(seed, 4, 7, 2, 3, 3);
    if (small.profile.devices.size() == 1 || small.profile.rank_count() > 4) {
      continue;
    }
    const auto plan = expect_equal_to_brute_force(small, ++cases % 2 == 1);
    reordered += plan && !plan->rank_order.empty() ? 1 : 0;
    uneven += plan && (!plan->stage_tensor.empty() || !plan->replica_batches.empty()) ? 1 : 0;
  }
  EXPECT_GT(reordered, 2);
  EXPECT_GT(uneven, 0);
}

TEST(Search, AlwaysGivesAPlanThatCanBePinnedOrSaysWhatIsShort) {
  int planned = 0;
  int compared = 0;
  const int cases = is_long_run() && !is_sanitized ? 120 : 16;  // A sanitizer makes a search far slower.
  for (int seed = 0; seed < cases; ++seed) {
    SCOPED_TRACE(seed);
    const Case any(seed, 60, 300, 5, 8, 4);
    const parallel::PlanConstraints limit{
        .memory_limit = seed % 3 == 0 ? std::optional(any.pick("limit", 6000) * mebibyte) : std::nullopt};
    const Planner planner(any.workload, any.profile, limit,
                          seed % 2 == 0 ? Planner::Mode::run : Planner::Mode::advise);
    const std::vector<Candidate> found = planner.search(3, 0.2);
    if (found.empty()) {
      EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits, {"short", "That plan is", "What would help"},
                             [&] { planner.candidates(1); }));
      continue;
    }
    ++planned;
    const Candidate& best = found.front();
    EXPECT_TRUE(best.fits() && best.seconds() > 0 && std::isfinite(best.seconds()));
    parallel::PlanConstraints constraints =
        parallel::PlanConstraints::exactly(plan_from(to_json(best.plan), {}));
    constraints.memory_limit = limit.memory_limit;
    const Candidate again =
        Planner(any.workload, any.profile, constraints, Planner::Mode::advise).candidates(1).front();
    EXPECT_EQ(to_json(again), to_json(best));
    if (seed % 4 > 1) {
      continue;
    }
    for (const Alternative& other : usual_alternatives(planner, best)) {
      ++compared;
      EXPECT_EQ(other.verdict.starts_with("does not fit"), !other.candidate.fits()) << other.verdict;
    }
  }
  EXPECT_GT(compared, 0);
  EXPECT_GT(planned, cases / 2);
  EXPECT_LT(planned, cases);
}

}  // namespace
}  // namespace braid::planner
