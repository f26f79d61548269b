// Preemption in the middle of a step. support/signals.h records SIGTERM, SIGINT and SIGUSR1. Normally the run
// then saves and stops at the next step boundary, in `Saver::on_step_boundary`; this is for when that is too
// late.
#pragma once

#include "checkpoints/saver.h"
#include "checkpoints/state_lock.h"
#include "support/ticker.h"

namespace braid::checkpoints {

/// Keeps a job within `checkpoint.grace`. From a thread and a channel of its own, it asks the other ranks
/// whether a signal has waited too long for a step boundary. If so, it saves the last finished step and ends
/// the process.
///
/// A step changes the state only in its update. So the work in progress need not be unwound, only kept from
/// updating.
class PreemptionHandler {
 public:
  /// Collective, as is destroying it. `view` is called while the state lock is blocked. All the arguments
  /// must outlive it.
  PreemptionHandler(double grace_seconds, StateLock& state_lock, Saver& saver,
                    std::function<StateView()> view, parallel::Communicator& world,
                    CheckpointListener listener);
  PreemptionHandler(const PreemptionHandler&) = delete;
  PreemptionHandler& operator=(const PreemptionHandler&) = delete;
  ~PreemptionHandler() { state_lock_.close(); }

 private:
  // Returns whether to keep polling.
  bool poll(bool is_shutting_down);
  [[noreturn]] void save_and_exit(int signal);
  [[noreturn]] void fail_alone(const std::exception& error) const;

  double grace_seconds_;
  StateLock& state_lock_;
  Saver& saver_;
  std::function<StateView()> view_;
  std::unique_ptr<parallel::Communicator> channel_;
  CheckpointListener emit_;
  Ticker ticker_;
};

/// How long after a signal a step boundary is waited for: half the notice, or less if a save needs more.
double patience_seconds(double grace_seconds, double save_seconds);

}  // namespace braid::checkpoints
