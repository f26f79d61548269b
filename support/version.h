// Braid's version, and that of its network protocol.
#pragma once

#include <string>

namespace braid {

/// "0.1.0"
std::string version();

/// The version, with a number that rises whenever a message between nodes changes. All nodes of a job must
/// have the same.
std::string protocol_version();

}  // namespace braid
