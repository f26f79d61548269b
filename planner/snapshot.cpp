#include "planner/snapshot.h"

#include <algorithm>

namespace braid {
namespace {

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
