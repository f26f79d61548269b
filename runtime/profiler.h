// Measures what the running plan cannot reveal: blocks at other plans' shapes, and other plans' links.
// All ranks measure the same thing at the same time, so that they compete as they would in a step, and all
// end with the same profile.
#pragma once

#include "parallel/model.h"
#include "planner/search.h"
#include "runtime/resources.h"

namespace braid {

/// Times one block of each kind at the candidates' shapes, leaving out those that need over `spare_bytes`.
void measure_blocks(Profile& profile, const Model& model, const std::vector<Candidate>& candidates,
                    int64_t batch, int64_t spare_bytes, Communicator& world);

/// Times each collective that a candidate uses, over the groups that it would use.
void measure_links(Profile& profile, const std::vector<Candidate>& candidates, const Device& device,
                   const Resources& resources, Communicator& world);

}  // namespace braid
