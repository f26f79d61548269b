// Signal handling for agents and the console.
#pragma once

#include <functional>

#include "launch/net/event_loop.h"

namespace braid::launch {

/// Delivers SIGTERM, SIGINT, SIGUSR1 and SIGCHLD through the loop, and turns SIGPIPE into an ordinary write
/// error. Only one subscription may exist at a time.
Subscription watch_signals(EventLoop& loop,
                           const std::function<void(int signal, bool is_second_ctrl_c)>& callback);

}  // namespace braid::launch
