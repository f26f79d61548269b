// A periodic background thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace braid {

/// Calls `tick` on a thread of its own, with a pause after each call, until it returns false. Destroying the
/// ticker cuts the pause short for one last call, whose argument is true.
class Ticker {
 public:
  Ticker(double pause_seconds, std::function<bool(bool is_last)> tick)
      : thread_([pause = std::chrono::duration<double>(pause_seconds),
                 tick = std::move(tick)](const std::stop_token& stop) {
          std::mutex unshared;
          std::unique_lock lock(unshared);
          for (bool is_last = false; tick(is_last) && !is_last; is_last = stop.stop_requested()) {
            std::condition_variable_any().wait_for(lock, stop, pause, [] { return false; });
          }
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace braid
