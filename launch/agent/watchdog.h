// Hang detection for one worker.
#pragma once

#include <sys/types.h>

#include <array>

#include "launch/rendezvous/messages.h"
#include "support/crash.h"
#include "support/heartbeat.h"

namespace braid::launch {

/// Distinguishes a stuck worker from a slow one. A worker that runs, waits for a disk, waits for another rank
/// or completes any work is not stuck, however long its step or its checkpoint takes.
class Watchdog {
 public:
  Watchdog(pid_t process, double now)
      : process_(process), last_heartbeat_time_(now), last_progress_(now), last_check_time_(now) {}

  void on_heartbeat(const Heartbeat& heartbeat, double now);
  const Heartbeat& heartbeat() const { return heartbeat_; }
  double seconds_without_progress(double now) const { return now - last_progress_; }
  /// Whether a recent heartbeat says that it is waiting for another rank.
  bool is_waiting(double now) const { return heartbeat_.is_waiting && now < last_heartbeat_time_ + 0.5; }
  /// Whether the kernel's OOM killer has acted recently.
  bool has_memory_run_out() const { return memory_kills() > kills_[0]; }

  /// Call it often. If the worker has hung, it returns a description that can follow "rank 2".
  std::optional<std::string> check(const LaunchPolicy& policy, double now);

 private:
  pid_t process_;
  Heartbeat heartbeat_;
  double last_heartbeat_time_;
  double last_progress_;
  double last_check_time_;
  double stopped_seconds_ = 0;
  double idle_seconds_ = 0;
  double last_count_ = 0;
  std::array<int64_t, 2> kills_{memory_kills(), memory_kills()};  // The last two counts of OOM kills.
};

}  // namespace braid::launch
