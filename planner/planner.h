// Where plans are searched for and ranked: start at `Planner::candidates`. `braid plan` prints that ranking,
// and a running job chooses from it in plan_policy.h. search/ finds the plans, and cost/ predicts their time
// and memory.
#pragma once

#include <future>

#include "planner/search/search.h"

namespace braid::planner {

/// Chooses plans for one job on one set of machines. The workload must outlive it.
class Planner {
 public:
  enum class Mode {
    run,     ///< The ranks are running. All are used if possible, and none may exceed its own memory.
    advise,  ///< They are hypothetical. Fewer may be used, and `memory_limit` stands for their memory.
  };

  /// Throws bad input if no plan could meet the constraints, whatever the memory.
  Planner(const Workload& workload, Profile profile, parallel::PlanConstraints constraints,
          Mode mode = Mode::run, Goal goal = {});

  const Workload& workload() const { return *workload_; }
  /// Its devices have the memory that the limit and their reserves leave.
  const Profile& profile() const { return profile_; }
  const parallel::PlanConstraints& constraints() const { return constraints_; }
  const Goal& goal() const { return goal_; }

  std::vector<SearchSpace::Degrees> degrees() const { return space(ranks_).degrees(); }
  /// Whether the constraints leave anything to choose.
  bool has_choice() const;
  Candidate price(const parallel::Plan& plan) const { return planner::price(*workload_, profile_, plan); }

  /// Up to `count` plans that meet the constraints and fit in memory, best first. There may be none.
  std::vector<Candidate> search(size_t count, double effort = 1) const;
  /// The same, but if none fits, it throws an error with the nearest plan, its shortfall and what would help.
  std::vector<Candidate> candidates(size_t count) const;
  /// The plan whose fullest rank has the most room, or is the least short.
  Candidate lowest_memory() const;

  void set_listener(SearchListener listener) { listener_ = std::move(listener); }

  /// This planner, whose searches find only plans with one tensor degree.
  Planner without_stage_degrees() const;
  /// This planner, with only a `fraction` of the memory that each rank has for tensors.
  Planner with_memory_fraction(double fraction) const;
  /// This planner, with other constraints but the same memory limit. Empty if no plan could meet them.
  std::optional<Planner> with_constraints(const parallel::PlanConstraints& constraints) const;

 private:
  void resolve_ranks();
  SearchSpace space(std::optional<int> ranks) const { return {*workload_, profile_, constraints_, ranks}; }
  Problem problem(const SearchSpace& space, double effort = 1) const {
    return {.workload = *workload_,
            .profile = profile_,
            .constraints = constraints_,
            .space = space,
            .goal = goal_,
            .effort = effort,
            .on_simulated = listener_};
  }
  std::optional<Planner> offloading() const;
  std::vector<Planner> dividing_sequences(std::optional<int> ranks, bool if_nothing_fits) const;
  std::optional<Candidate> lowest_memory_on(std::optional<int> ranks) const;
  bool could_fit_unconstrained(const Profile& profile) const;
  std::future<std::vector<Candidate>> start_search(
      bool is_long, std::function<std::vector<Candidate>(const Planner&)> search) const;
  std::vector<Candidate> search_contexts(std::optional<int> ranks, size_t count, double effort,
                                         bool if_nothing_fits) const;
  std::vector<Candidate> search_any_context(std::optional<int> ranks, size_t count, double effort) const;
  std::vector<Candidate> search_within_constraints(std::optional<int> ranks, size_t count,
                                                   double effort) const;
  std::vector<Candidate> search_on(std::optional<int> ranks, size_t count, double effort) const;
  Error nothing_fits() const;

  const Workload* workload_;
  Profile profile_;
  parallel::PlanConstraints constraints_;
  Mode mode_;
  Goal goal_;
  std::optional<int> ranks_;  // How many a plan should use, unless any number will do.
  bool tries_stage_degrees_ = true;
  SearchListener listener_;
};

}  // namespace braid::planner
