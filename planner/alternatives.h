// Compares the best plan with the usual hand-picked ones, for `braid plan`.
#pragma once

#include "planner/planner.h"

namespace braid::planner {

/// One of the ways in which people usually split a job, at its best, and how it compares with the choice.
struct Alternative {
  std::string name;
  Candidate candidate;  ///< Its lowest-memory plan, if none fits.
  std::string verdict;
};

/// Plain data parallelism, ZeRO-3, tensor groups that fill the smallest node, and a pipeline, each on all the
/// devices.
std::vector<Alternative> usual_alternatives(const Planner& planner, const Candidate& best);

/// The best plan with one tensor degree for all stages, given the `ranking` of a search for `count` plans.
/// Empty if none fits.
std::optional<Candidate> best_uniform_plan(const Planner& planner, const std::vector<Candidate>& ranking,
                                           size_t count);

}  // namespace braid::planner
