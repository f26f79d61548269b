// The allocator behind CPU tensors. It keeps freed memory for reuse, so that a steady step takes no page
// faults, and it merges freed neighbours, so that the resident set stays close to what is in use.
#pragma once

#include <cstdint>

namespace braid::kernels::memory_pool {

/// Makes the pool LibTorch's CPU allocator. Call it first in `main`.
void install();

/// Asks the pool to stay resident in at most `bytes`, by returning unused pages to the system when it
/// would grow past that. Only a `strict` cap also refuses to have more than that in use.
void set_cap(int64_t bytes, bool strict = false);

/// Refuses to have more than `bytes` in use whatever the cap, as a device that is full does.
void set_capacity(int64_t bytes);

/// Returns all unused pages to the system.
void trim();

struct Usage {
  int64_t used_bytes = 0;
  int64_t peak_used_bytes = 0;  ///< Since `reset_peak`.
  int64_t resident_bytes = 0;
};

Usage usage();
void reset_peak();

}  // namespace braid::kernels::memory_pool
