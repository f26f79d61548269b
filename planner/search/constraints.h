// Checks a user's constraints against the model, and lists the parallel degrees that they allow.
#pragma once

#include <string>
#include <vector>

#include "parallel/plan/plan_fields.h"
#include "support/error.h"

namespace braid::planner {

/// Throws bad input if the constraints contradict the model, the batch or each other.
void check_constraints(const ModelSpec& spec, int64_t batch, const parallel::PlanConstraints& constraints);

/// Whether the constraints allow a plan's data, tensor and pipeline degrees.
bool allows_degrees(const parallel::PlanConstraints& constraints, const parallel::Plan& degrees);

/// Every data × tensor × pipeline that uses exactly `ranks` ranks, suits the model and meets the constraints,
/// as plans with only their degrees set.
std::vector<parallel::Plan> possible_degrees(const ModelSpec& spec,
                                             const parallel::PlanConstraints& constraints, int ranks);

/// Says why there are none, on the ranks that `holder`, such as "the job", has.
Error no_degrees_error(const ModelSpec& spec, const parallel::PlanConstraints& constraints, int ranks,
                       const std::string& holder);

}  // namespace braid::planner
