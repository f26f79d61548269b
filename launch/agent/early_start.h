#pragma once

namespace braid {

/// Set to "no", it saves a third of a second as UCX loads. Only transports that register memory need the
/// hooks.
inline constexpr const char* memory_hooks_variable = "UCX_MEM_EVENTS";

/// Marks that setting as early_start.cpp's own, and not the user's.
inline constexpr const char* early_start_variable = "BRAID_EARLY_START";

}  // namespace braid
