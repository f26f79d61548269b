#pragma once

#include "launch/rendezvous/messages.h"

namespace braid {

/// Lines to follow the news of a hang: what each rank is at, and which the others wait for.
std::string describe_hang(const std::map<std::string, std::vector<StallLocation>>& by_node);

}  // namespace braid
