#include "planner/search/search.h"

#include <algorithm>
#include <memory>
#include <set>
#include <tuple>

#include "planner/search/analytic_cost_model.h"
#include "planner/search/cuts.h"
#include "planner/search/lower_bounds.h"

namespace braid {
namespace {

// A closed form is seldom over the walk's time, and then by less than this.
constexpr double margin = 1.06;

// With no more ways than this to cut a model, all are tried.
constexpr int few_cuts = 130;

class Search {
 public:
  Search(const Problem& problem, size_t count)
      : problem_(problem),
        workload_(problem.workload),
        count_(count),
        choices_(problem.workload, problem.profile, problem.constraints, problem.ranks),
        allowance_(problem.effort * (25e3 + 200.0 * problem.profile.rank_count())),
        threshold_(problem.score_to_beat) {}

  std::vector<Candidate> run() && {
    const std::vector<LowerBound> prospects = list_prospects(problem_, choices_);
    for (auto next = prospects.begin(); next != prospects.end() || !leads_.empty();) {
      if (next != prospects.end() && (leads_.empty() || next->score < leads_.front().priority)) {
        if (may_spend(Phase::outline) && might_beat(next->seconds, next->price_per_hour, threshold_)) {
          outline(next->degrees);
        }
        ++next;
      } else {
        std::ranges::pop_heap(leads_, std::greater<>(), &SearchNode::priority);
        SearchNode lead = std::move(leads_.back());
        leads_.pop_back();
        follow(std::move(lead));
      }
    }
    std::vector<Candidate> best;
    best.reserve(found_.size());
    for (auto& [family, candidate] : found_) {
      best.push_back(std::move(candidate));
    }
    std::ranges::stable_sort(best, {},
                             [&](const Candidate& candidate) { return problem_.goal.score(candidate); });
    best.resize(std::min(best.size(), count_));
    return best;
  }

 private:
  enum class Phase { outline, cut, walk };
  using Family = std::tuple<int, int, int, int>;

  // An outline, or once it has its cuts, a draft.
  struct SearchNode {
    Plan plan;
    std::shared_ptr<const PlanTopology> topology;
    double seconds = 0;
    int64_t reserve = 0;
    double priority = 0;
  };

  static Family family_of(const Plan& plan) { return {plan.pipeline, plan.tensor, plan.data, plan.zero}; }

  // Plans that the closed forms misjudge in the same way.
  static Family kin_of(const Plan& plan) {
    return {plan.pipeline, plan.tensor, static_cast<int>(plan.placement), std::max(1, plan.effective_zero())};
  }

  // Effort is counted in what are roughly microseconds. With nothing to show yet, a phase may go over.
  bool may_spend(Phase phase) const {
    const double allowance = phase == Phase::walk ? 2 * allowance_ : allowance_;
    return spent_[static_cast<int>(phase)] < (found_.empty() ? 2 * allowance : allowance);
  }
  void spend(Phase phase, double effort) { spent_[static_cast<int>(phase)] += effort; }

  bool might_beat(double seconds, double price_per_hour, double score) const {
    return problem_.goal.score(seconds / margin, price_per_hour) < score;
  }

  bool is_promising(const SearchNode& lead) const {
    const auto rival = found_.find(family_of(lead.plan));
    return might_beat(
        lead.seconds, lead.topology->price_per_hour,
        rival == found_.end() ? threshold_ : std::min(threshold_, problem_.goal.score(rival->second)));
  }

  // Leads whose kin have disappointed wait their turn, so that they cannot use up all the effort.
  double priority_of(const SearchNode& lead) const {
    const auto known = disappointments_.find(kin_of(lead.plan));
    return problem_.goal.score(lead.seconds * (known != disappointments_.end() ? known->second : 1),
                               lead.topology->price_per_hour);
  }

  void add(SearchNode lead) {
    if (!is_promising(lead)) {
      return;
    }
    lead.priority = priority_of(lead);
    leads_.push_back(std::move(lead));
    std::ranges::push_heap(leads_, std::greater<>(), &SearchNode::priority);
  }

  void follow(SearchNode lead) {
    const bool is_draft = !lead.plan.stage_blocks.empty();
    if (!may_spend(is_draft ? Phase::walk : Phase::cut) || !is_promising(lead)) {
      return;
    }
    if (priority_of(lead) > lead.priority) {
      return add(std::move(lead));
    }
    is_draft ? walk(std::move(lead)) : cut(lead);
  }

  AnalyticCostModel outline_of(const SearchNode& lead) const {
    return {workload_, problem_.profile, *lead.topology, problem_.constraints, lead.plan, lead.reserve};
  }

  void outline(const Choices::Degrees& degrees) {
    for (Plan& plan : choices_.placements(degrees)) {
      if (problem_.vary && !problem_.vary(plan)) {
        continue;
      }
      plan.zero = choices_.zero_stages(plan).front();  // Only under ZeRO does a plan have shard groups.
      const auto topology = std::make_shared<const PlanTopology>(problem_.profile, plan);
      spend(Phase::outline, 10 + 0.12 * plan.ranks() + static_cast<double>(topology->slots.size()));
      for (const std::vector<int64_t>& shares : choices_.shares(plan, *topology)) {
        plan.replica_batches = shares;
        outline_micro_batches({plan, topology});
      }
    }
  }

  void outline_micro_batches(SearchNode lead) {
    for (const int64_t size : choices_.micro_batches(lead.plan)) {
      lead.plan.micro_batch = size;
      bool any_fits = false;
      for (const int zero : choices_.zero_stages(lead.plan)) {
        lead.plan.zero = zero;
        const std::optional<double> seconds = outline_of(lead).ideal_seconds();
        spend(Phase::outline, 1.5 + 0.25 * static_cast<double>(lead.topology->slots.size()));
        any_fits |= seconds.has_value();
        if (seconds) {
          add({lead.plan, lead.topology, *seconds});
        }
      }
      if (!any_fits) {
        return;
      }
    }
  }

  void cut(const SearchNode& lead) {
    const AnalyticCostModel outline = outline_of(lead);
    if (const auto fixed = choices_.fixed_cuts(lead.plan)) {
      return add_draft(lead, outline, *fixed);
    }
    std::vector<std::vector<int>> cuts =
        all_cuts(workload_.spec().block_count(), lead.plan.pipeline, few_cuts);
    if (cuts.empty()) {
      spend(Phase::cut, 8 * static_cast<double>(lead.topology->slots.size()));
      cuts.push_back(even_stage_blocks(workload_.spec(), lead.plan.pipeline));
      if (const auto fastest = outline.fastest_cuts(); fastest && *fastest != cuts.front()) {
        cuts.push_back(*fastest);
      }
    }
    for (const std::vector<int>& counts : cuts) {
      add_draft(lead, outline, counts);
    }
  }

  void add_draft(const SearchNode& lead, const AnalyticCostModel& outline, const std::vector<int>& cuts) {
    spend(Phase::cut, 1 + 0.5 * static_cast<double>(lead.topology->slots.size()));
    if (auto draft = outline.draft(cuts)) {
      add({std::move(draft->plan), lead.topology, draft->seconds, lead.reserve});
    }
  }

  void walk(SearchNode lead) {
    const Plan& plan = lead.plan;
    if (!walked_.insert(to_string(plan)).second) {
      return;
    }
    const double passes = workload_.spec().block_count() * (plan.effective_zero() >= 2 ? 3 : 1) +
                          4.0 * plan.pipeline * plan.rounds();
    const Layout layout(workload_.spec(), plan);
    const std::vector<MemoryUse> slots = step_memory(workload_, problem_.profile, *lead.topology, layout);
    spend(Phase::walk, 20 + 0.3 * passes * plan.micro_batches_to_peak(workload_.batch()));
    if (!std::ranges::all_of(slots, &MemoryUse::fits)) {
      return slim(std::move(lead), slots);
    }

    Candidate candidate = price(workload_, problem_.profile, *lead.topology, layout, slots);
    spend(Phase::walk, (0.25 + 0.2 * lead.topology->channel_count()) * passes *
                           std::min(plan.micro_batch_count(workload_.batch()), 3 * plan.pipeline + 3));
    const double disappointment = std::max(1.0, candidate.seconds() / lead.seconds);
    double& least = disappointments_.try_emplace(kin_of(plan), disappointment).first->second;
    least = std::min(least, disappointment);
    if (keep(std::move(candidate))) {
      add_neighbours(lead);
    }
  }

  // The closed form has counted too little memory. Stages that are over recompute one more layer, and if any
  // has none left, the outline is cut again with more in reserve.
  void slim(SearchNode lead, const std::vector<MemoryUse>& slots) {
    Plan& plan = lead.plan;
    const AnalyticCostModel outline = outline_of(lead);
    std::vector<int> counts;
    int64_t shortfall = 0;
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      int64_t excess = 0;
      for (size_t slot = stage; slot < slots.size(); slot += plan.pipeline) {
        excess = std::max(excess, slots[slot].total() - slots[slot].limit);
      }
      counts.push_back(static_cast<int>(plan.recomputed_layers(stage)) + (excess > 0 ? 1 : 0));
      if (counts.back() > outline.recompute_bounds(stage, plan.blocks_of(stage)).second) {
        shortfall = std::max(shortfall, excess);
      }
    }
    if (shortfall == 0) {
      problem_.constraints.set_recompute(plan, counts);
    } else if (choices_.fixed_cuts(plan) ||
               !all_cuts(workload_.spec().block_count(), plan.pipeline, few_cuts).empty()) {
      return;
    } else {
      lead.reserve = 2 * lead.reserve + shortfall;
      plan.stage_blocks.clear();
    }
    add(std::move(lead));
  }

  // Gives whether it is the best of all so far.
  bool keep(Candidate candidate) {
    const double score = problem_.goal.score(candidate);
    const auto [entry, is_new] = found_.try_emplace(family_of(candidate.plan), candidate);
    // Of two that differ only by rounding, the earlier is the plainer.
    if (!is_new && score > problem_.goal.score(entry->second) * (1 - 1e-9)) {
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
  void add_neighbours(const SearchNode& lead) {
    const Plan& plan = lead.plan;
    if (!choices_.fixed_cuts(plan)) {
      const AnalyticCostModel outline = outline_of(lead);
      for (int stage = 1; stage < plan.pipeline; ++stage) {
        for (const int moved : {-1, 1}) {
          std::vector<int> cuts = plan.stage_blocks;
          cuts[stage - 1] += moved;
          cuts[stage] -= moved;
          if (std::ranges::count(cuts, 0) == 0) {
            add_draft(lead, outline, cuts);
          }
        }
      }
    }
    if (plan.replica_batches.empty() || problem_.constraints.replica_batches || plan.data > 4) {
      return;
    }
    for (int from = 0; from < plan.data; ++from) {
      for (int to = 0; to < plan.data; ++to) {
        if (from == to || plan.replica_batches[from] < plan.sample_group) {
          continue;
        }
        SearchNode other{plan, lead.topology};
        other.plan.stage_blocks.clear();
        other.plan.replica_batches[from] -= plan.sample_group;
        other.plan.replica_batches[to] += plan.sample_group;
        other.plan.keep_groups_whole();
        outline_micro_batches(std::move(other));
      }
    }
  }

  const Problem& problem_;
  const Workload& workload_;
  size_t count_;
  Choices choices_;
  double allowance_;
  double threshold_;  // The score that a plan must beat to be listed.
  std::array<double, 3> spent_{};
  std::vector<SearchNode> leads_;  // A heap.
  std::set<std::string> walked_;
  std::map<Family, double> disappointments_;
  std::map<Family, Candidate> found_;
};

}  // namespace

std::vector<Candidate> best_plans(const Problem& problem, size_t count) {
  return Search(problem, count).run();
}

}  // namespace braid
