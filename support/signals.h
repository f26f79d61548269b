// Handles SIGTERM, SIGINT and SIGUSR1 as requests to stop, which is how preemption reaches a rank.
#pragma once

#include <array>
#include <csignal>
#include <optional>
#include <string>

#include "support/error.h"

namespace braid {

inline constexpr std::array stop_signals = {SIGTERM, SIGINT, SIGUSR1};
sigset_t stop_signal_set();

/// While there is nothing to save, those signals end the process at once, with the status of a stop.
void exit_on_stop_signals();

/// From now on, the signals are only recorded. A second Ctrl-C at the terminal still ends the process, and a
/// closed pipe no longer does.
void catch_stop_signals();

/// Stands for a stop that an agent asks for, only to start the job's workers again on other nodes. It is
/// lower than any signal that a user stops a job with.
inline constexpr int regroup_signal = 1;

/// Acts as if the signal had arrived. Until signals are caught, that ends the process.
void request_stop(int signal);

struct StopRequest {
  int signal = 0;
  double seconds_ago = 0;
};

/// The first request that has arrived, if any.
std::optional<StopRequest> stop_request();

/// "SIGTERM"
std::string stop_signal_name(int signal);

inline ExitStatus status_after(int signal) { return static_cast<ExitStatus>(128 + signal); }

/// Ends the process as if the signal had not been caught.
void die_of(int signal);

}  // namespace braid
