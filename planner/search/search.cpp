#include "planner/search/search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <memory>
#include <ranges>
#include <tuple>

#include "parallel/plan/balance.h"
#include "planner/search/analytic_cost_model.h"
#include "planner/search/cuts.h"
#include "planner/search/degrees_queue.h"

namespace braid::planner {
namespace {

// Effort is counted in what are roughly microseconds. Each phase has this budget, but simulation has twice as
// much.
constexpr double base_budget = 22e3;
constexpr double budget_per_root_rank = 750;

// The effort of one operation: a fixed part, and a part for each stage slot or action that it visits.
struct Effort {
  double fixed = 0;
  double each = 0;

  double of(double count) const { return fixed + each * count; }
};

constexpr Effort topology_effort{.fixed = 10, .each = 0.12};     // By rank, and 1 more for each slot.
constexpr Effort ideal_time_effort{.fixed = 1.5, .each = 0.25};  // These three are by slot.
constexpr Effort balancing_effort{.each = 8};
constexpr Effort estimate_effort{.fixed = 1, .each = 0.5};
constexpr Effort memory_effort{.fixed = 20, .each = 0.3};    // By action.
constexpr Effort action_effort{.fixed = 0.25, .each = 0.2};  // For one action's time, by replica class.

// Under ZeRO-2 and 3 a program has about three times as many actions for each block.
constexpr int sharded_action_factor = 3;
constexpr double actions_per_chunk = 4;
// `step_time` extrapolates from about this many micro-batches for each stage.
constexpr int simulated_micro_batches_per_stage = 3;

// Moving a sample between each pair of replicas is tried only for this many replicas or fewer.
constexpr int most_replicas_to_rebalance = 4;

constexpr double never = std::numeric_limits<double>::infinity();

// Scores that are relatively this close differ only by rounding.
constexpr double score_tolerance = 1e-9;

// An analytic estimate seldom exceeds the simulated time, and then by less than this factor.
constexpr double estimate_margin = 1.06;

// The number of a search's best plans whose degrees later searches try their options on first.
constexpr int first_degrees_kept = 4;
constexpr int later_degrees_kept = 1;

// With no more ways than this to cut a model, all are tried.
constexpr int exhaustive_cuts_limit = 130;

class Search {
 public:
  Search(const Problem& problem, size_t count)
      : problem_(problem),
        workload_(problem.workload),
        count_(count),
        choices_(problem.space),
        budget_(problem.effort *
                (base_budget + budget_per_root_rank * std::sqrt(problem.profile.rank_count()))),
        threshold_(problem.score_to_beat) {}

  std::vector<Candidate> run() && {
    DegreesQueue degrees(problem_);
    for (const SearchSpace::Degrees* proven : degrees.proven()) {
      expand(*proven);
    }
    spent_ = {};
    const auto is_worthwhile = [&](const LowerBound& bound) {
      return might_beat(bound.seconds, bound.price_per_hour, threshold_);
    };
    while (true) {
      const std::optional<double> score =
          may_spend(Phase::expand) ? degrees.next_score(is_worthwhile) : std::nullopt;
      if (!score && queue_.empty()) {
        return std::move(*this).ranking();
      }
      if (score && (queue_.empty() || *score < queue_.front().priority)) {
        degrees.take_next([&](const SearchSpace::Degrees& next) { return expand(next); });
      } else {
        std::ranges::pop_heap(queue_, std::greater<>(), &SearchNode::priority);
        SearchNode node = std::move(queue_.back());
        queue_.pop_back();
        advance(std::move(node));
      }
    }
  }

 private:
  enum class Phase { expand, cut, simulate };
  using Family = decltype(family_of({}));
  using PlanClass = std::array<int, 6>;

  struct Underestimate {
    double time = 1;
    double price = 1;
  };

  // A plan that has yet to be simulated. Its `stage_blocks` are empty until its cuts have been chosen.
  struct SearchNode {
    parallel::Plan plan;
    std::shared_ptr<const PlanTopology> topology;
    double seconds = 0;
    int64_t reserve = 0;
    double priority = 0;

    double slot_count() const { return static_cast<double>(topology->slots.size()); }
  };

  // Plans that the analytic model misjudges in the same way. It leaves out the price of traffic between
  // zones.
  static PlanClass error_class_of(const SearchNode& node) {
    const parallel::Plan& plan = node.plan;
    return {plan.pipeline,
            plan.tensor,
            static_cast<int>(plan.placement),
            std::max(1, plan.effective_zero()),
            node.topology->spans_zones ? 1 : 0,
            plan.expert};
  }

  // It also leaves the best degrees in the history.
  std::vector<Candidate> ranking() && {
    SearchHistory& history = *problem_.history;
    std::vector<Candidate> best;
    best.reserve(found_.size());
    for (auto& [family, candidate] : found_) {
      best.push_back(std::move(candidate));
    }
    std::ranges::stable_sort(best, {},
                             [&](const Candidate& candidate) { return problem_.goal.score(candidate); });
    for (const Candidate& candidate :
         best | std::views::take(history.best_degrees.empty() ? first_degrees_kept : later_degrees_kept)) {
      const SearchSpace::Degrees* degrees = degrees_of_.at(family_of(candidate.plan));
      if (std::ranges::count(history.best_degrees, degrees) == 0) {
        history.best_degrees.push_back(degrees);
      }
    }
    best.resize(std::min(best.size(), count_));
    return best;
  }

  // Until a plan has been found, each phase may spend double.
  bool may_spend(Phase phase) const {
    const double budget = phase == Phase::simulate ? 2 * budget_ : budget_;
    return spent_[static_cast<int>(phase)] < (found_.empty() ? 2 * budget : budget);
  }
  void spend(Phase phase, double effort) { spent_[static_cast<int>(phase)] += effort; }

  bool might_beat(double seconds, double price_per_hour, double score) const {
    return problem_.goal.score(seconds / estimate_margin, price_per_hour) < score;
  }

  bool is_promising(const SearchNode& node) const {
    const auto incumbent = found_.find(family_of(node.plan));
    return might_beat(node.seconds, node.topology->price_per_hour,
                      incumbent == found_.end()
                          ? threshold_
                          : std::min(threshold_, problem_.goal.score(incumbent->second)));
  }

  // Nodes of a class that has been underestimated are delayed, so that they cannot use up all the effort.
  double priority_of(const SearchNode& node) const {
    const auto known = underestimates_.find(error_class_of(node));
    const Underestimate factors = known != underestimates_.end() ? known->second : Underestimate();
    return problem_.goal.score(node.seconds * factors.time, node.topology->price_per_hour * factors.price);
  }

  void add(SearchNode node) {
    if (!is_promising(node)) {
      return;
    }
    node.priority = priority_of(node);
    queue_.push_back(std::move(node));
    std::ranges::push_heap(queue_, std::greater<>(), &SearchNode::priority);
  }

  void advance(SearchNode node) {
    const bool has_cuts = !node.plan.stage_blocks.empty();
    if (!may_spend(has_cuts ? Phase::simulate : Phase::cut) || !is_promising(node)) {
      return;
    }
    if (priority_of(node) > node.priority) {
      add(std::move(node));
    } else if (has_cuts) {
      simulate(std::move(node));
    } else {
      choose_cuts(node);
    }
  }

  AnalyticCostModel cost_model_of(const SearchNode& node) const {
    return {workload_, problem_.profile, *node.topology, problem_.constraints, node.plan, node.reserve};
  }

  // This and the next return the least estimate of any plan that might fit.
  double expand(const SearchSpace::Degrees& degrees) {
    double least = never;
    for (parallel::Plan& plan : choices_.placements(degrees)) {
      if (problem_.vary && !problem_.vary(plan)) {
        continue;
      }
      plan.zero = choices_.zero_stages(plan).front();  // Only under ZeRO does a plan have shard groups.
      for (parallel::Plan family = plan; const int zero : choices_.zero_stages(plan)) {
        family.zero = zero;
        degrees_of_[family_of(family)] = &degrees;
      }
      const auto topology = std::make_shared<const PlanTopology>(problem_.profile, plan);
      spend(Phase::expand, topology_effort.of(plan.ranks() * (plan.context > 1 || plan.expert > 1 ? 2 : 1)) +
                               static_cast<double>(topology->slots.size()));
      for (const std::vector<int64_t>& shares : choices_.shares(plan, *topology)) {
        plan.replica_batches = shares;
        least = std::min(least, expand_micro_batches({plan, topology}));
      }
    }
    return least;
  }

  double expand_micro_batches(SearchNode node) {
    double least = never;
    for (const int64_t size : choices_.micro_batches(node.plan)) {
      node.plan.micro_batch = size;
      bool any_fits = false;
      for (const int zero : choices_.zero_stages(node.plan)) {
        node.plan.zero = zero;
        const std::optional<double> seconds = cost_model_of(node).ideal_seconds();
        spend(Phase::expand, ideal_time_effort.of(node.slot_count()));
        any_fits |= seconds.has_value();
        if (seconds) {
          least = std::min(least, *seconds);
          add({node.plan, node.topology, *seconds});
        }
      }
      if (!any_fits) {
        break;
      }
    }
    return least;
  }

  void choose_cuts(const SearchNode& node) {
    const AnalyticCostModel model = cost_model_of(node);
    if (const auto fixed = choices_.fixed_cuts(node.plan)) {
      add_with_cuts(node, model, *fixed);
      return;
    }
    std::vector<std::vector<int>> cuts =
        all_cuts(workload_.spec().block_count(), node.plan.pipeline, exhaustive_cuts_limit);
    if (cuts.empty()) {
      spend(Phase::cut, balancing_effort.of(node.slot_count()));
      cuts.push_back(parallel::even_stage_blocks(workload_.spec(), node.plan.pipeline));
      if (const auto fastest = model.fastest_cuts(); fastest && *fastest != cuts.front()) {
        cuts.push_back(*fastest);
      }
    }
    for (const std::vector<int>& counts : cuts) {
      add_with_cuts(node, model, counts);
    }
  }

  void add_with_cuts(const SearchNode& node, const AnalyticCostModel& model, const std::vector<int>& cuts) {
    spend(Phase::cut, estimate_effort.of(node.slot_count()));
    if (auto estimate = model.with_cuts(cuts)) {
      add({.plan = std::move(estimate->plan),
           .topology = node.topology,
           .seconds = estimate->seconds,
           .reserve = node.reserve});
    }
  }

  void simulate(SearchNode node) {
    const parallel::Plan& plan = node.plan;
    std::vector<parallel::Plan>& simulated = simulated_[family_of(plan)];
    if (std::ranges::count(simulated, plan) > 0) {
      return;
    }
    simulated.push_back(plan);
    const double actions =
        workload_.spec().block_count() * (plan.effective_zero() >= 2 ? sharded_action_factor : 1) +
        actions_per_chunk * plan.pipeline * plan.rounds();
    const parallel::Layout layout(workload_.spec(), plan);
    const std::vector<MemoryUse> slots = step_memory(workload_, problem_.profile, *node.topology, layout);
    spend(Phase::simulate, memory_effort.of(actions * parallel::micro_batches_to_peak(workload_.spec(), plan,
                                                                                      workload_.batch())));
    if (!std::ranges::all_of(slots, &MemoryUse::fits)) {
      reduce_memory(std::move(node), slots);
      return;
    }

    Candidate candidate = price(workload_, problem_.profile, *node.topology, layout, slots);
    spend(Phase::simulate, action_effort.of(node.topology->replica_class_count()) * actions *
                               std::min(plan.micro_batch_count(workload_.batch()),
                                        simulated_micro_batches_per_stage * (plan.pipeline + 1)));
    const double node_price = node.topology->price_per_hour;
    const Underestimate found{.time = std::max(1.0, candidate.seconds() / node.seconds),
                              .price = node_price > 0 ? candidate.price_per_hour / node_price : 1};
    Underestimate& least = underestimates_.try_emplace(error_class_of(node), found).first->second;
    least = {.time = std::min(least.time, found.time), .price = std::min(least.price, found.price)};
    if (problem_.on_simulated) {
      problem_.on_simulated();
    }
    if (keep(std::move(candidate))) {
      add_neighbours(node);
    }
  }

  // The analytic model has counted too little memory. Stages that are over recompute one more layer, and if
  // any has none left, the cuts are chosen again with more memory in reserve.
  void reduce_memory(SearchNode node, const std::vector<MemoryUse>& slots) {
    parallel::Plan& plan = node.plan;
    const AnalyticCostModel model = cost_model_of(node);
    std::vector<int> counts;
    int64_t shortfall = 0;
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      int64_t excess = 0;
      for (size_t slot = stage; slot < slots.size(); slot += plan.pipeline) {
        excess = std::max(excess, slots[slot].total() - slots[slot].limit);
      }
      counts.push_back(static_cast<int>(plan.recomputed_layers(stage)) + (excess > 0 ? 1 : 0));
      if (counts.back() > model.recompute_bounds(stage, plan.blocks_of(stage)).second) {
        shortfall = std::max(shortfall, excess);
      }
    }
    if (shortfall == 0) {
      problem_.constraints.set_recompute(plan, counts);
    } else if (choices_.fixed_cuts(plan) ||
               !all_cuts(workload_.spec().block_count(), plan.pipeline, exhaustive_cuts_limit).empty()) {
      return;
    } else {
      node.reserve = 2 * node.reserve + shortfall;
      plan.stage_blocks.clear();
    }
    add(std::move(node));
  }

  // Returns whether it is the best of all so far.
  bool keep(Candidate candidate) {
    const double score = problem_.goal.score(candidate);
    const auto [entry, is_new] = found_.try_emplace(family_of(candidate.plan), candidate);
    // Of two that differ only by rounding, the earlier is the plainer.
    if (!is_new && score > problem_.goal.score(entry->second) * (1 - score_tolerance)) {
      return false;
    }
    entry->second = std::move(candidate);
    std::vector<double> scores;
    scores.reserve(found_.size());
    for (const auto& [family, other] : found_) {
      scores.push_back(problem_.goal.score(other));
    }
    std::ranges::sort(scores);
    if (scores.size() >= count_) {
      threshold_ = std::min(threshold_, scores[count_ - 1]);
    }
    return score == scores.front();
  }

  // Plans that differ by a block across one cut, or by a sample between two replicas.
  void add_neighbours(const SearchNode& node) {
    const parallel::Plan& plan = node.plan;
    if (!choices_.fixed_cuts(plan)) {
      const AnalyticCostModel model = cost_model_of(node);
      for (int stage = 1; stage < plan.pipeline; ++stage) {
        for (const int moved : {-1, 1}) {
          std::vector<int> cuts = plan.stage_blocks;
          cuts[stage - 1] += moved;
          cuts[stage] -= moved;
          if (std::ranges::count(cuts, 0) == 0) {
            add_with_cuts(node, model, cuts);
          }
        }
      }
    }
    if (plan.replica_batches.empty() || problem_.constraints.replica_batches ||
        plan.data > most_replicas_to_rebalance) {
      return;
    }
    for (int from = 0; from < plan.data; ++from) {
      for (int to = 0; to < plan.data; ++to) {
        if (from == to || plan.replica_batches[from] < plan.sample_group) {
          continue;
        }
        SearchNode other{plan, node.topology};
        other.plan.stage_blocks.clear();
        other.plan.replica_batches[from] -= plan.sample_group;
        other.plan.replica_batches[to] += plan.sample_group;
        other.plan.align_to_sample_groups();
        expand_micro_batches(std::move(other));
      }
    }
  }

  const Problem& problem_;
  const Workload& workload_;
  size_t count_;
  const SearchSpace& choices_;
  double budget_;
  double threshold_;  // The score that a plan must beat to be listed.
  std::array<double, 3> spent_{};
  std::vector<SearchNode> queue_;  // A heap.
  std::map<Family, std::vector<parallel::Plan>> simulated_;
  std::map<PlanClass, Underestimate> underestimates_;
  std::map<Family, const SearchSpace::Degrees*> degrees_of_;
  std::map<Family, Candidate> found_;
};

}  // namespace

std::vector<Candidate> best_plans(const Problem& problem, size_t count) {
  return Search(problem, count).run();
}

}  // namespace braid::planner
