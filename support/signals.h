// SIGTERM, SIGINT and SIGUSR1, as requests to stop.
#pragma once

#include <optional>
#include <string>

#include "support/error.h"

namespace braid {

/// For while there is nothing to save: those signals end the process at once, with the status of a stop.
void exit_on_stop_signals();

/// From now on, they are only noted. A second Ctrl-C at the terminal still ends the process, and a closed
/// pipe no longer does.
void catch_stop_signals();

struct StopRequest {
  int signal = 0;
  double seconds_ago = 0;
};

/// The first that has come.
std::optional<StopRequest> stop_request();

/// Becomes readable with the first request, for `poll`.
int stop_descriptor();

/// "SIGTERM"
std::string stop_signal_name(int signal);

inline ExitStatus status_after(int signal) { return static_cast<ExitStatus>(128 + signal); }

/// Ends the process as if the signal had not been caught.
void die_of(int signal);

}  // namespace braid
