// Dividing a loop among a rank's threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "support/range.h"

namespace braid::kernels::cpu {

/// The number of threads among which `count` items of about `cost` elements each are worth dividing.
int threads_for(int64_t count, int64_t cost);

/// Calls `body` once for each of `threads` shares, in parallel.
void on_threads(int threads, c10::function_ref<void(Share)> body);

}  // namespace braid::kernels::cpu
