#pragma once

#include "planner/memory.h"
#include "planner/pins.h"
#include "planner/profile.h"

namespace braid {

/// A plan, with what the planner expects of it.
struct Candidate {
  Plan plan;
  double seconds = 0;  ///< For a step.
  MemoryUse memory;
};

/// Chooses plans for one job on a number of ranks. It is deterministic: ranks that give it the same
/// arguments get the same answers. The spec must outlive it.
class Planner {
 public:
  /// `memory_limit` applies where the pins give none.
  Planner(const ModelSpec& spec, Workload workload, Pins pins, int ranks, int64_t memory_limit);

  int64_t memory_limit() const { return limit_; }
  Candidate price(const Plan& plan, const Profile& profile) const;

  /// The plans that keep the pins and fit in memory, fastest first. If none fits, throws an error that
  /// gives the nearest plan and its shortfall. A plan that is already `running` is always among them.
  std::vector<Candidate> candidates(const Profile& profile, const std::optional<Plan>& running = {}) const;

  /// A plan to start on: the fastest that leaves a quarter of the memory free for profiling and for the
  /// switch, or else the leanest.
  Candidate safe_start(const std::vector<Candidate>& candidates) const;

  /// Whether a plan takes more than the three quarters of the memory that count as safe.
  bool is_near_limit(const Candidate& candidate) const { return candidate.memory.total() > limit_ / 4 * 3; }

  /// What to try after `failed` has run out of memory: the plans whose tensors take a tenth less, fastest
  /// first, or else the leanest of all, if that is any leaner.
  std::vector<Candidate> leaner_than(const Candidate& failed, const Profile& profile) const;

  /// The fastest candidate that the state can be moved to within the memory limit.
  std::optional<Candidate> fastest_reachable(const Plan& current,
                                             const std::vector<Candidate>& candidates) const;

  /// Whether moving to `better` saves more over the remaining steps than it costs, by more than noise.
  bool repays_switch(const Candidate& current, const Candidate& better, int64_t steps,
                     const Profile& profile) const;

 private:
  /// The plans that fit in `limit`, fastest first, and the leanest of all.
  std::pair<std::vector<Candidate>, Candidate> search(const Profile& profile, int64_t limit) const;
  std::vector<Plan> variants(const Plan& degrees, const Profile& profile) const;
  std::vector<int64_t> micro_batch_choices(const Plan& plan) const;
  std::vector<std::vector<int>> cut_choices(const Plan& plan, const Profile& profile) const;

  const ModelSpec* spec_;
  Workload workload_;
  Pins pins_;
  std::vector<Plan> degrees_;
  int64_t limit_;
};

/// Cuts `costs` into `stages` runs, none empty, so that the dearest run is as cheap as it can be.
std::vector<int> balanced_stage_blocks(const std::vector<double>& costs, int stages);

}  // namespace braid
