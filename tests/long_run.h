#pragma once

#include <cstdlib>

namespace braid {

/// With BRAID_LONG_TESTS, tests that draw their cases from a seed try more of them.
inline bool is_long_run() noexcept { return std::getenv("BRAID_LONG_TESTS") != nullptr; }

}  // namespace braid
