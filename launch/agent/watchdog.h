#pragma once

#include <sys/types.h>

#include "launch/rendezvous/messages.h"
#include "support/vitals.h"

namespace braid {

/// Tells a worker that is stuck from one that is slow. One that runs, waits for a disk, waits for another
/// rank or ends any piece of work is not stuck, however long its step or its save may take.
class Watchdog {
 public:
  Watchdog(pid_t process, double now)
      : process_(process), last_pulse_(now), last_progress_(now), last_look_(now) {}

  void feel(const Vitals& pulse, double now);
  const Vitals& vitals() const { return vitals_; }
  double seconds_without_progress(double now) const { return now - last_progress_; }

  /// To be called often. It gives what is wrong, to follow "rank 2".
  std::optional<std::string> look(const Rules& rules, double now);

 private:
  pid_t process_;
  Vitals vitals_;
  double last_pulse_;
  double last_progress_;
  double last_look_;
  double stopped_seconds_ = 0;
  double idle_seconds_ = 0;
};

}  // namespace braid
