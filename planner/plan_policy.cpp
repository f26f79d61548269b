#include "planner/plan_policy.h"

#include <algorithm>
#include <cmath>

namespace braid {
namespace {

constexpr size_t fallbacks = 10;

// For the room that a planner leaves for tensors, what part of it a rank's tensors may take.
double part_of_room(const MemoryUse& use, int64_t tensors) {
  return static_cast<double>(tensors) / static_cast<double>(std::max<int64_t>(1, use.limit - use.process));
}

// Roughly how long it takes to move the state from one plan to another.
double switch_seconds(const Workload& workload, const Profile& profile, const Plan& from, const Plan& to) {
  if (same_layout(from, to)) {
    return 0;
  }
  // At worst, each rank's whole state comes from other nodes. It is also cleared, packed and unpacked.
  const Layout layout(workload.spec(), to);
  std::vector<double> arriving(profile.nodes.size());
  double longest = 0;
  for (const int rank : to.working_ranks()) {
    const auto bytes = static_cast<double>(state_bytes(workload, layout, rank));
    const NodeProfile& node = profile.node_of(rank);
    const double network = profile.nodes.size() > 1
                               ? (arriving[profile.ranks[rank].node] += bytes) / node.network.bytes_per_second
                               : 0;
    longest = std::max(longest, std::max(network, bytes / node.inside.bytes_per_second) +
                                    5 * bytes / profile.device_of(rank).rates.memory_bytes);
  }
  return longest;
}

Profile slowed(Profile profile, double compute_factor, double link_factor) {
  for (DeviceProfile& device : profile.devices) {
    device.slowdown *= compute_factor;
  }
  for (NodeProfile& node : profile.nodes) {
    for (LinkSpeed* link : {&node.inside, &node.network}) {
      *link = {link->latency * link_factor, link->bytes_per_second / link_factor};
    }
  }
  return profile;
}

// By stage. A tied weight is owned by the first that uses it.
std::vector<int64_t> snapshot_bytes(const Workload& workload, const Layout& layout) {
  std::vector<int64_t> bytes(layout.plan().pipeline);
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    bytes[layout.stages_of(bucket).front()] +=
        layout.size_of(bucket) / layout.plan().data * (1 + workload.moments()) * workload.master_bytes();
  }
  return bytes;
}

}  // namespace

Candidate safe_start(const Planner& planner) {
  Candidate fastest = planner.candidates(1).front();
  if (!is_near_limit(fastest)) {
    return fastest;
  }
  const MemoryUse& use = fastest.fullest;
  std::vector<Candidate> ample =
      planner.with_memory_fraction(part_of_room(use, use.limit / 4 * 3 - use.process)).search(1);
  if (ample.empty()) {
    ample = planner.with_memory_fraction(0.75).search(1);
  }
  const bool idles_more = !ample.empty() && ample.front().plan.ranks() < fastest.plan.ranks();
  const Candidate start =
      ample.empty() || idles_more ? planner.lowest_memory() : planner.price(ample.front().plan);
  return start.fits() && start.plan.ranks() == fastest.plan.ranks() ? start : fastest;
}

std::optional<Candidate> first_reachable(const Planner& planner, const Plan& current,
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

std::vector<Candidate> plans_with_less_memory(const Planner& planner, const Candidate& failed) {
  const MemoryUse& use = failed.fullest;
  std::vector<Candidate> smaller =
      planner.with_memory_fraction(part_of_room(use, use.tensors() / 10 * 9)).search(fallbacks);
  for (Candidate& candidate : smaller) {
    candidate = planner.price(candidate.plan);
  }
  if (!smaller.empty()) {
    return smaller;
  }
  const Candidate lowest_memory = planner.lowest_memory();
  return lowest_memory.fullest.fullness() < use.fullness() ? std::vector{lowest_memory} : smaller;
}

void match_measured_step(Profile& profile, const std::vector<double>& slowdowns, const Workload& workload,
                         const Plan& plan, double seconds) {
  const Layout layout(workload.spec(), plan);
  const auto predicted = [&](double compute_factor) {
    const Profile trial = slowed(profile, compute_factor, 1).with_slowdowns(slowdowns);
    return step_time(workload, trial, PlanTopology(trial, plan), layout).total();
  };
  for (int round = 0; round < 3; ++round) {
    constexpr double nudge = 1.1;
    const double now = predicted(1);
    const double compute = std::clamp(std::log(predicted(nudge) / now) / std::log(nudge), 0.0, 1.0);
    const double links = 1 - compute;
    const double blame = std::log(seconds / now) / (compute * compute + links * links);
    profile = slowed(std::move(profile), std::exp(blame * compute), std::exp(blame * links));
  }
}

int64_t largest_snapshot(const Workload& workload, const Plan& plan) {
  return std::ranges::max(snapshot_bytes(workload, Layout(workload.spec(), plan)));
}

Candidate with_snapshot(const Planner& planner, Candidate candidate) {
  const Layout layout(planner.workload().spec(), candidate.plan);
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

}  // namespace braid
