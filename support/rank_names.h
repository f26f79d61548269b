// Formats a list of ranks for messages.
#pragma once

#include <string>
#include <vector>

namespace braid {

/// "ranks 0 to 3, 7". They may come in any order, and more than once.
std::string name_ranks(std::vector<int> ranks);

}  // namespace braid
