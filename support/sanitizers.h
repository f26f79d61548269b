// Support for builds with AddressSanitizer and ThreadSanitizer.
#pragma once

#include <mutex>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace braid {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

// A mutex that ThreadSanitizer does not see, nor what is done under it. One that all threads take all the
// time, as an allocator's, would otherwise seem to order their work, and hide their races.
#ifdef __SANITIZE_THREAD__
class UninstrumentedMutex {
 public:
  // The sanitizer ignores everything between these two annotations.
  void lock() {
    __tsan_mutex_pre_signal(this, 0);
    mutex_.lock();
  }

  void unlock() {
    mutex_.unlock();
    __tsan_mutex_post_signal(this, 0);
  }

 private:
  std::mutex mutex_;
};
#else
using UninstrumentedMutex = std::mutex;
#endif

}  // namespace braid
