#include "planner/plan_policy.h"

#include <algorithm>

#include "support/units.h"

namespace braid::planner {
namespace {

// Searches return several plans, as the best may be rejected, out of reach, or without room for a snapshot.
constexpr size_t switch_candidates = 12;
constexpr size_t fallback_candidates = 10;

// The number of top-ranked plans whose variants also compete.
constexpr size_t varied_candidates = 3;
constexpr int most_varied_stages = 4;

// A plan with room for a snapshot may be this much slower than one without.
constexpr double snapshot_handicap = 1.05;

// A plan that has worked is given up after running out of memory this often.
constexpr int most_failures = 3;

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

std::optional<Candidate> first_reachable(const Planner& planner, const parallel::Plan& current,
                                         const std::vector<Candidate>& candidates) {
  const auto found = std::ranges::find_if(
      candidates, [&](const Candidate& candidate) { return is_reachable(planner, current, candidate.plan); });
  return found != candidates.end() ? std::optional(*found) : std::nullopt;
}

// The plan with other micro-batch sizes and cuts, and with options turned over that the search keeps only for
// a clear gain.
std::vector<parallel::Plan> variants_of(const parallel::Plan& plan, const Planner& planner) {
  const parallel::PlanConstraints& constraints = planner.constraints();
  const int64_t batch = planner.workload().batch();
  const int count = plan.micro_batch_count(batch);
  std::vector<parallel::Plan> variants;
  for (const int other : {count / 4, count / 2, 2 * count, 4 * count}) {
    if (!constraints.micro_batch) {
      variants.emplace_back(plan).micro_batch =
          round_up(ceil_div(plan.largest_share(batch), std::max(1, other)), plan.sample_group);
    }
  }
  if (!constraints.sequence_parallel && plan.tensor > 1 &&
      std::ranges::any_of(planner.workload().spec().blocks, &BlockSpec::divides_positions)) {
    variants.emplace_back(plan).sequence_parallel = !plan.sequence_parallel;
  }
  if (!constraints.schedule && plan.pipeline > 1 && plan.rounds() == 1) {
    variants.emplace_back(plan).schedule = plan.schedule == parallel::Schedule::zero_bubble
                                               ? parallel::Schedule::one_f_one_b
                                               : parallel::Schedule::zero_bubble;
  }
  const bool may_cut =
      !constraints.stage_blocks && plan.stage_recompute.empty() && plan.pipeline <= most_varied_stages;
  for (int stage = 1; may_cut && stage < plan.pipeline; ++stage) {
    for (const auto& [from, to] : {std::pair(stage - 1, stage), std::pair(stage, stage - 1)}) {
      if (plan.stage_blocks[from] > 1) {
        std::vector<int>& cuts = variants.emplace_back(plan).stage_blocks;
        --cuts[from];
        ++cuts[to];
      }
    }
  }
  return variants;
}

// A search keeps one plan of each family, and the cost model is no surer of that choice than of any other.
std::vector<Candidate> with_variants(const Planner& planner, std::vector<Candidate> candidates) {
  const size_t varied = std::min(candidates.size(), varied_candidates);
  for (size_t index = 0; index < varied; ++index) {
    for (const parallel::Plan& plan : variants_of(candidates[index].plan, planner)) {
      if (std::ranges::count(candidates, plan, &Candidate::plan) > 0) {
        continue;
      }
      if (Candidate candidate = planner.price(plan); candidate.fits()) {
        candidates.push_back(std::move(candidate));
      }
    }
  }
  return candidates;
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
    const int stage = layout.stages_of(bucket).front();
    bytes[stage] += layout.size_of(stage, bucket) / layout.replicas_of(bucket) * (1 + workload.moments()) *
                    workload.master_bytes();
  }
  return bytes;
}

}  // namespace

ProposedPlan PlanPolicy::choose_fastest(const Planner& planner, bool is_profile_measured) const {
  const std::vector<Contender> all =
      with_handicaps(planner, planner.candidates(wants_snapshot_ ? switch_candidates : 1));
  const auto score = [](const Contender& each) { return each.candidate.seconds() * each.handicap; };
  ProposedPlan choice{.plan = std::ranges::min(all, {}, score).plan(),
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

ProposedPlan PlanPolicy::choose_as_learnt(const Planner& planner, const StepTimeModel& model) const {
  const std::vector<Contender> all =
      with_handicaps(planner, with_variants(planner, planner.candidates(switch_candidates)));
  const auto score = [&](const Contender& each) { return model.seconds(each.candidate) * each.handicap; };
  return {.plan = std::ranges::min(all, {}, score).plan(),
          .reason = {.cause = DecisionCause::fastest_as_learnt}};
}

std::vector<Contender> PlanPolicy::contenders(const Planner& planner, const parallel::Plan& current) const {
  std::vector<Candidate> candidates = with_variants(planner, planner.search(switch_candidates));
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return candidate.plan == current || candidate.plan.ranks() < current.ranks() ||
           std::ranges::count(failures_, candidate.plan) > 0;
  });
  candidates.insert(candidates.begin(), planner.price(current));
  return with_handicaps(planner, std::move(candidates));
}

std::optional<parallel::Plan> PlanPolicy::last_that_worked() const {
  const auto found = std::find_if(history_.rbegin(), history_.rend(), [&](const parallel::Plan& plan) {
    return std::ranges::count(failures_, plan) < most_failures;
  });
  return found != history_.rend() ? std::optional(*found) : std::nullopt;
}

ProposedPlan PlanPolicy::choose_fallback(const Planner& planner, const Decision& failed, int rank,
                                         const std::optional<parallel::Plan>& state_plan,
                                         bool keeps_constraints) const {
  std::optional<parallel::Plan> choice = last_that_worked();
  if (!choice || keeps_constraints) {
    std::vector<Candidate> smaller = plans_with_less_memory(planner, failed.choice);
    std::erase_if(smaller, [&](const Candidate& candidate) {
      return std::ranges::count(failures_, candidate.plan) > 0 ||
             (state_plan && !is_reachable(planner, *state_plan, candidate.plan));
    });
    choice = smaller.empty() ? choice : smaller.front().plan;
  }
  if (!choice) {
    throw Error(
        ExitStatus::no_plan_fits,
        fmt::format("no plan fits in memory: rank {} ran out under {}, which was predicted to take {} "
                    "of {}, and the planner has no plan that uses less.\n  Add ranks or memory, "
                    "leave more of [parallel] to the planner, or shrink the model or model.sequence.",
                    rank, to_string(failed.choice.plan), format_bytes(failed.choice.fullest.total()),
                    format_bytes(failed.choice.fullest.limit)));
  }
  return {.plan = *choice,
          .reason = {.cause = DecisionCause::out_of_memory,
                     .failed_rank = rank,
                     .failed_plan = failed.choice.plan},
          .shortlist = failed.shortlist};
}

// Once a prediction has proved too low, only a plan that has run without failing is trusted to leave room for
// a snapshot.
void PlanPolicy::add_snapshot(Decision& decision, const Planner& planner) const {
  if (!wants_snapshot_) {
    return;
  }
  decision.snapshot_bytes = largest_snapshot(planner.workload(), decision.choice.plan);
  const parallel::Plan& plan = decision.choice.plan;
  const bool is_trusted = failures_.empty() || (has_run(plan) && std::ranges::count(failures_, plan) == 0);
  if (spare_host_bytes_) {
    decision.snapshot_fits = decision.snapshot_bytes + decision.choice.memory.offloaded <= *spare_host_bytes_;
  } else if (Candidate fuller = with_snapshot(planner, decision.choice); fuller.fits() && is_trusted) {
    decision.choice = std::move(fuller);
    decision.snapshot_fits = true;
  }
}

bool PlanPolicy::needs_dry_run(const Candidate& candidate) const {
  return !has_run(candidate.plan) && (!failures_.empty() || is_near_limit(candidate));
}

void PlanPolicy::record_run(const parallel::Plan& plan) {
  if (history_.empty() || history_.back() != plan) {
    std::erase(history_, plan);
    history_.push_back(plan);
  }
}

std::vector<Contender> PlanPolicy::with_handicaps(const Planner& planner,
                                                  std::vector<Candidate> candidates) const {
  std::vector<Contender> all;
  all.reserve(candidates.size());
  for (Candidate& candidate : candidates) {
    const bool pauses = wants_snapshot_ && !spare_host_bytes_ && !with_snapshot(planner, candidate).fits();
    all.push_back({.candidate = std::move(candidate), .handicap = pauses ? snapshot_handicap : 1});
  }
  return all;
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

bool is_reachable(const Planner& planner, const parallel::Plan& from, const parallel::Plan& to) {
  return switch_memory(planner.workload(), planner.profile(), from, to).fits();
}

// At worst, each rank's whole state comes from other nodes, and over the slowest link from its zone.
double switch_seconds(const Planner& planner, const parallel::Plan& from, const parallel::Plan& to) {
  const Profile& profile = planner.profile();
  if (parallel::same_layout(planner.workload().spec(), from, to)) {
    return 0;
  }
  const parallel::Layout layout(planner.workload().spec(), to);
  std::vector<double> into_node(profile.nodes.size());
  std::vector<double> into_zone(profile.zone_count());
  double longest = 0;
  for (const int rank : to.working_ranks()) {
    const auto bytes =
        static_cast<double>(state_bytes(planner.workload(), layout, layout.mesh().place_of(rank).stage));
    const NodeProfile& node = profile.node_of(rank);
    double transfer = bytes / node.inside.bytes_per_second;
    if (profile.nodes.size() > 1) {
      transfer =
          std::max(transfer, (into_node[profile.ranks[rank].node] += bytes) / node.network.bytes_per_second);
    }
    into_zone[node.zone] += bytes;
    for (int zone = 0; zone < std::ssize(profile.zone_links); ++zone) {
      if (zone != node.zone) {
        transfer = std::max(
            transfer, into_zone[node.zone] / profile.zone_links[zone][node.zone].speed.bytes_per_second);
      }
    }
    longest = std::max(longest,
                       transfer + reshard_memory_passes * bytes / profile.device_of(rank).rates.memory_bytes);
  }
  return longest;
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

}  // namespace braid::planner
