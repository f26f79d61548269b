#include "kernels/cpu/copy.h"

#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "kernels/cpu/dispatch.h"

namespace braid::kernels::cpu {
namespace {

// memcpy streams only what is larger than the cache, which few single tensors are.
void stream(char* to, const char* from, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)
  constexpr size_t line = 64;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % line);
  std::memcpy(to, from, done);
  for (; done + line <= bytes; done += line) {
    for (size_t at = done; at < done + line; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

void copy_past_cache(const at::Tensor& to, const at::Tensor& from) {
  on_threads(threads_for(from.numel(), 1), [&](Share share) {
    const Range mine = split(static_cast<int64_t>(from.nbytes()), share, 64);
    stream(static_cast<char*>(to.data_ptr()) + mine.begin,
           static_cast<const char*>(from.const_data_ptr()) + mine.begin, mine.size());
  });
}

}  // namespace braid::kernels::cpu
