// Tells the user how an imported model is parallelized.
#pragma once

#include "models/imported/graph.h"

namespace braid::models {

/// A few sentences, without their full stops: what tensor ranks split, what they replicate and why, and
/// whether samples can be packed. Layers whose names differ only in numbers appear once.
std::vector<std::string> parallelism_summary(const Graph& graph);

}  // namespace braid::models
