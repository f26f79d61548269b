// The options of a plan that a first search leaves off. Each multiplies the plans, and helps in only some
// cases, so they are tried one after another, on top of those that have helped.
#pragma once

#include "planner/search/search.h"

namespace braid {

/// Improves on what a search of `problem` has `found`, with the options that its pins leave open.
std::vector<Candidate> with_options(const Problem& problem, std::vector<Candidate> found, size_t count);

/// As `lowest_memory_plan`, with the open options that save memory if it does not fit without them.
std::optional<Candidate> lowest_memory_with_options(const Problem& problem);

}  // namespace braid
