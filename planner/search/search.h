// A best-first search for plans. It picks the parallel degrees, then the placement, micro-batch size and ZeRO
// stage, and then the pipeline cuts and recompute. Each partial plan gets an estimate that errs low, and the
// most promising is extended. Only complete plans that might beat the best so far are simulated.
//
// Its effort is counted, not timed, so the same arguments always give the same answer. In a small case it
// runs out of plans to try before it runs out of effort.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>

#include "planner/search/candidate.h"
#include "planner/search/search_space.h"

namespace braid::planner {

/// Is told of each plan whose step has been simulated, so that a long search can show its progress.
using SearchListener = std::function<void()>;

/// What one search of a space has found out, from which the next one starts.
struct SearchHistory {
  using Region = std::array<int, 5>;

  std::map<Region, double> underestimates;  ///< By how much the lower bounds of similar degrees were too low.
  std::vector<const SearchSpace::Degrees*> best_degrees;
};

struct Problem {
  /// Which of the space's degrees are searched. Uneven ones have a search of their own, so that they cannot
  /// take the effort of the usual ones.
  enum class Stages { of_one_degree, of_unequal_degrees };

  const Workload& workload;
  const Profile& profile;
  const parallel::PlanConstraints& constraints;
  const SearchSpace& space;
  Goal goal;
  Stages stages = Stages::of_one_degree;
  double effort = 1;  ///< Against the usual, which grows with the cluster.
  /// If set, it turns on options in each placement that is tried, or says that they make no difference there.
  std::function<bool(parallel::Plan&)> vary;
  double score_to_beat = std::numeric_limits<double>::infinity();
  SearchListener on_simulated;
  std::shared_ptr<SearchHistory> history = std::make_shared<SearchHistory>();
};

/// Up to `count` plans that fit in memory, best first. Each is the best of its degrees and ZeRO stage.
std::vector<Candidate> best_plans(const Problem& problem, size_t count);

/// The plan whose fullest rank has the most room, or is the least short. Empty if the constraints leave no
/// degrees.
std::optional<Candidate> lowest_memory_plan(const Problem& problem);

/// Improves on what a search of `problem` has `found`, with the options that its constraints leave open.
std::vector<Candidate> with_options(const Problem& problem, std::vector<Candidate> found, size_t count);

/// As `lowest_memory_plan`, with the open options that save memory if it does not fit without them.
std::optional<Candidate> lowest_memory_with_options(const Problem& problem);

}  // namespace braid::planner
