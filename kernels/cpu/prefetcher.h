// Fetches memory while arithmetic hides the wait.
#pragma once

#include <algorithm>
#include <cstdint>

#include "support/range.h"

namespace braid::kernels::cpu {

/// Brings an array into the second-level cache, a part at each of a number of calls.
class Prefetcher {
 public:
  template <class T>
  Prefetcher(const T* data, int64_t count, int64_t calls)
      : bytes_(reinterpret_cast<const char*>(data)),
        size_(count * static_cast<int64_t>(sizeof(T))),
        part_(ceil_div(size_, std::max<int64_t>(1, calls))) {}

  void operator()() {
    constexpr int64_t cache_line = 64;
    for (const int64_t end = std::min(size_, done_ + part_); done_ < end; done_ += cache_line) {
      __builtin_prefetch(bytes_ + done_, 0, 2);
    }
  }

 private:
  const char* bytes_;
  int64_t size_;
  int64_t part_;
  int64_t done_ = 0;
};

/// Calls two of them together.
inline auto prefetch_both(Prefetcher first, Prefetcher second) {
  return [=]() mutable {
    first();
    second();
  };
}

}  // namespace braid::kernels::cpu
