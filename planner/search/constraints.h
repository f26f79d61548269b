// Checks a user's constraints against the model, and lists the parallel degrees that they allow.
#pragma once

#include <string>
#include <vector>

#include "parallel/plan/plan_fields.h"
#include "support/error.h"

namespace braid::planner {

/// Throws bad input if the constraints contradict the model, the batch or each other.
void check_constraints(const ModelSpec& spec, int64_t batch, const parallel::PlanConstraints& constraints);

/// Whether the constraints allow a plan's degrees.
bool allows_degrees(const parallel::PlanConstraints& constraints, const parallel::Plan& degrees);

/// Up to this many ranks, every way to divide them among stages is a plan's to take.
inline constexpr int most_ranks_for_any_stage_degrees = 8;

/// The degrees that use exactly `ranks` ranks, suit the model and meet the constraints, as plans with only
/// their degrees set. Those with one tensor degree come first. On more than a few ranks, the only others are
/// pinned ones, though `SearchSpace` adds those that suit a cluster.
std::vector<parallel::Plan> possible_degrees(const ModelSpec& spec,
                                             const parallel::PlanConstraints& constraints, int ranks);

/// Says why there are none, on the ranks that `holder`, such as "the job", has.
Error no_degrees_error(const ModelSpec& spec, const parallel::PlanConstraints& constraints, int ranks,
                       const std::string& holder);

}  // namespace braid::planner
