#pragma once

#include <string>

namespace braid {

/// "0.1.0"
std::string version();

/// The version, and a number that rises whenever a message between nodes changes. A job's nodes must agree in
/// it.
std::string protocol_version();

}  // namespace braid
