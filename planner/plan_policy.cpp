#include "planner/plan_policy.h"

#include <algorithm>

#include "support/units.h"

namespace braid::planner {
namespace {

// Searches return several plans, as the best may be rejected, out of reach, or without room for a snapshot.
constexpr size_t switch_candidates = 12;
constexpr size_t fallback_candidates = 10;
constexpr size_t shortlist_length = 5;

// A plan that uses at most three quarters of the memory leaves room for profiling and for an error in its
// prediction.
constexpr int64_t safe_quarters = 3;
constexpr double safe_fullness = safe_quarters / 4.0;

// After running out of memory, tensors may take only nine tenths of what they did.
constexpr int64_t fallback_tenths = 9;

// Resharding clears, packs and unpacks the state, which reads or writes it this many times.
constexpr double reshard_memory_passes = 5;

bool is_near_limit(const Candidate& candidate) { return candidate.fullest.fullness() > safe_fullness; }

// For the room that a planner leaves for tensors, what part of it a rank's tensors may take.
double part_of_room(const MemoryUse& use, int64_t tensors) {
  return static_cast<double>(tensors) / static_cast<double>(std::max<int64_t>(1, use.limit - use.process));
}

// Roughly how long it takes to move the state from one plan to another.
double switch_seconds(const Workload& workload, const Profile& profile, const parallel::Plan& from,
                      const parallel::Plan& to) {
  if (parallel::same_layout(workload.spec(), from, to)) {
    return 0;
  }
  // At worst, each rank's whole state comes from other nodes.
  const parallel::Layout layout(workload.spec(), to);
  std::vector<double> arriving(profile.nodes.size());
  double longest = 0;
  for (const int rank : to.working_ranks()) {
    const auto bytes = static_cast<double>(state_bytes(workload, layout, rank));
    const NodeProfile& node = profile.node_of(rank);
    const double network = profile.nodes.size() > 1
                               ? (arriving[profile.ranks[rank].node] += bytes) / node.network.bytes_per_second
                               : 0;
    longest =
        std::max(longest, std::max(network, bytes / node.inside.bytes_per_second) +
                              reshard_memory_passes * bytes / profile.device_of(rank).rates.memory_bytes);
  }
  return longest;
}

// The plans whose tensors take less memory than those of `failed`, fastest first, or else the one that uses
// least of all, if that is any less.
std::vector<Candidate> plans_with_less_memory(const Planner& planner, const Candidate& failed) {
  const MemoryUse& use = failed.fullest;
  std::vector<Candidate> smaller =
      planner.with_memory_fraction(part_of_room(use, use.tensors() / 10 * fallback_tenths))
          .search(fallback_candidates);
  for (Candidate& candidate : smaller) {
    candidate = planner.price(candidate.plan);
  }
  if (!smaller.empty()) {
    return smaller;
  }
  const Candidate lowest_memory = planner.lowest_memory();
  return lowest_memory.fullest.fullness() < use.fullness() ? std::vector{lowest_memory} : smaller;
}

// By stage. A tied weight is owned by the first that uses it. Frozen weights never change, so they need no
// copy.
std::vector<int64_t> snapshot_bytes(const Workload& workload, const parallel::Layout& layout) {
  std::vector<int64_t> bytes(layout.plan().pipeline);
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    if (layout.spec().buckets[bucket].is_frozen) {
      continue;
    }
    bytes[layout.stages_of(bucket).front()] +=
        layout.size_of(bucket) / layout.plan().data * (1 + workload.moments()) * workload.master_bytes();
  }
  return bytes;
}

}  // namespace

ProposedPlan PlanPolicy::choose_fastest(const Planner& planner, bool is_profile_measured) const {
  const std::vector<Candidate> candidates = planner.candidates(wants_snapshot_ ? switch_candidates : 1);
  ProposedPlan choice{.plan = by_preference(planner, candidates).front().plan,
                      .reason = {.cause = DecisionCause::only_plan}};
  if (planner.has_choice()) {
    choice.reason.cause =
        is_profile_measured ? DecisionCause::fastest_by_cached_profile : DecisionCause::fastest_by_estimate;
  }
  return choice;
}

ProposedPlan PlanPolicy::choose_scheduled(const Planner& planner, const parallel::Plan& current,
                                          int64_t after_step) {
  if (const auto choice = first_reachable(planner, current, planner.candidates(switch_candidates))) {
    return {.plan = choice->plan, .reason = {.cause = DecisionCause::scheduled_switch}};
  }
  const DeviceProfile& device = planner.profile().device_of(0);
  throw Error(
      ExitStatus::no_plan_fits,
      fmt::format("the switch after step {} is short of memory: both plans fit in {}, but moving the "
                  "state between them does not; raise parallel.memory_limit, or switch to a nearer plan",
                  after_step, format_bytes(device.memory_bytes + device.reserve_bytes)));
}

ProposedPlan PlanPolicy::choose_from_profile(const Planner& planner, const parallel::Plan& current,
                                             int64_t steps_left, double least_gain) const {
  const Candidate running = planner.price(current);
  std::vector<Candidate> candidates = planner.search(switch_candidates);
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return candidate.plan == current || candidate.plan.ranks() < current.ranks() ||
           std::ranges::count(rejected_, candidate.plan) > 0;
  });
  candidates.insert(std::ranges::lower_bound(candidates, running.seconds(), {}, &Candidate::seconds),
                    running);
  const Candidate best =
      first_reachable(planner, current, by_preference(planner, candidates)).value_or(running);
  candidates.resize(std::min(candidates.size(), shortlist_length));
  if (is_switch_worthwhile(planner, running, best, steps_left, least_gain)) {
    return {
        .plan = best.plan,
        .reason = {.cause = DecisionCause::predicted_faster, .speedup = running.seconds() / best.seconds()},
        .shortlist = candidates};
  }
  return {.plan = current,
          .reason = {.cause = best.plan != current ? DecisionCause::gain_too_small
                                                   : DecisionCause::already_fastest},
          .shortlist = candidates};
}

ProposedPlan PlanPolicy::choose_rollback(const Planner& planner, const parallel::Plan& current,
                                         double step_seconds) const {
  const parallel::Plan& previous = history_[history_.size() - 2];
  if (!first_reachable(planner, current, {planner.price(previous)})) {
    return {.plan = current, .reason = {.cause = DecisionCause::rollback_does_not_fit}};
  }
  return {.plan = previous, .reason = {.cause = DecisionCause::rolled_back, .step_seconds = step_seconds}};
}

ProposedPlan PlanPolicy::choose_fallback(const Planner& planner, const Decision& failed, int rank,
                                         bool state_has_moved) const {
  const parallel::Plan& plan = failed.choice.plan;
  const std::vector<Candidate> smaller = plans_with_less_memory(planner, failed.choice);
  std::optional<Candidate> choice = smaller.empty() ? std::nullopt : std::optional(smaller.front());
  if (state_has_moved) {
    choice = first_reachable(planner, plan, smaller);
  }
  if (!history_.empty()) {
    const Candidate latest = planner.price(history_.back());
    if (!choice || choice->seconds() > latest.seconds()) {
      choice = latest;
    }
  }
  if (!choice) {
    throw Error(
        ExitStatus::no_plan_fits,
        fmt::format(
            "no plan fits in memory: rank {} ran out in a dry run of {}, which was predicted to take {} "
            "of {}, and the planner has no plan that uses less.\n  Add ranks or memory, "
            "leave more of [parallel] to the planner, or shrink the model or model.sequence.",
            rank, to_string(plan), format_bytes(failed.choice.fullest.total()),
            format_bytes(failed.choice.fullest.limit)));
  }
  return {.plan = choice->plan,
          .reason = {.cause = DecisionCause::out_of_memory, .failed_rank = rank, .failed_plan = plan},
          .shortlist = failed.shortlist};
}

// Once a prediction has proved too low, none is trusted to leave room for a snapshot.
void PlanPolicy::add_snapshot(Decision& decision, const Planner& planner) const {
  if (!wants_snapshot_) {
    return;
  }
  decision.snapshot_bytes = largest_snapshot(planner.workload(), decision.choice.plan);
  if (spare_host_bytes_) {
    decision.snapshot_fits = decision.snapshot_bytes + decision.choice.memory.offloaded <= *spare_host_bytes_;
  } else if (Candidate fuller = with_snapshot(planner, decision.choice);
             fuller.fits() && !has_run_out_of_memory_) {
    decision.choice = std::move(fuller);
    decision.snapshot_fits = true;
  }
}

bool PlanPolicy::needs_dry_run(const Candidate& candidate) const {
  return !has_run(candidate.plan) && (has_run_out_of_memory_ || is_near_limit(candidate));
}

void PlanPolicy::record_run(const parallel::Plan& plan) {
  std::erase(history_, plan);
  history_.push_back(plan);
}

std::vector<Candidate> PlanPolicy::by_preference(const Planner& planner,
                                                 std::vector<Candidate> candidates) const {
  if (wants_snapshot_ && !spare_host_bytes_) {
    prefer_plan_with_snapshot(planner, candidates);
  }
  return candidates;
}

Candidate safe_start(const Planner& planner) {
  Candidate fastest = planner.candidates(1).front();
  if (!is_near_limit(fastest)) {
    return fastest;
  }
  const MemoryUse& use = fastest.fullest;
  std::vector<Candidate> ample =
      planner.with_memory_fraction(part_of_room(use, use.limit / 4 * safe_quarters - use.process)).search(1);
  if (ample.empty()) {
    ample = planner.with_memory_fraction(safe_fullness).search(1);
  }
  const bool idles_more = !ample.empty() && ample.front().plan.ranks() < fastest.plan.ranks();
  const Candidate start =
      ample.empty() || idles_more ? planner.lowest_memory() : planner.price(ample.front().plan);
  return start.fits() && start.plan.ranks() == fastest.plan.ranks() ? start : fastest;
}

std::optional<Candidate> first_reachable(const Planner& planner, const parallel::Plan& current,
                                         const std::vector<Candidate>& candidates) {
  for (const Candidate& candidate : candidates) {
    if (switch_memory(planner.workload(), planner.profile(), current, candidate.plan).fits()) {
      return candidate;
    }
  }
  return std::nullopt;
}

bool is_switch_worthwhile(const Planner& planner, const Candidate& current, const Candidate& better,
                          int64_t steps, double least_gain) {
  const double gain = current.seconds() - better.seconds();
  return gain > least_gain * current.seconds() &&
         gain * static_cast<double>(steps) >
             switch_seconds(planner.workload(), planner.profile(), current.plan, better.plan);
}

int64_t largest_snapshot(const Workload& workload, const parallel::Plan& plan) {
  return std::ranges::max(snapshot_bytes(workload, parallel::Layout(workload.spec(), plan)));
}

Candidate with_snapshot(const Planner& planner, Candidate candidate) {
  const parallel::Layout layout(planner.workload().spec(), candidate.plan);
  const std::vector<int64_t> bytes = snapshot_bytes(planner.workload(), layout);
  std::vector<MemoryUse> slots = step_memory(planner.workload(), planner.profile(),
                                             PlanTopology(planner.profile(), candidate.plan), layout);
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    slots[slot].snapshot = bytes[slot % bytes.size()];
  }
  candidate.memory = std::ranges::max(slots, {}, &MemoryUse::total);
  candidate.fullest = std::ranges::max(slots, {}, &MemoryUse::fullness);
  return candidate;
}

void prefer_plan_with_snapshot(const Planner& planner, std::vector<Candidate>& candidates) {
  constexpr double most_slowdown = 1.05;
  for (auto each = candidates.begin(); each != candidates.end(); ++each) {
    if (each->seconds() > most_slowdown * candidates.front().seconds()) {
      return;
    }
    if (!with_snapshot(planner, *each).fits()) {
      continue;
    }
    std::rotate(candidates.begin(), each, each + 1);
    return;
  }
}

}  // namespace braid::planner
