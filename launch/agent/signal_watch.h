#pragma once

#include <functional>

#include "launch/net/event_loop.h"

namespace braid {

/// Delivers SIGTERM, SIGINT, SIGUSR1 and SIGCHLD through the loop, and makes a closed pipe an error like any
/// other. `is_second_ctrl_c` marks a second Ctrl-C at the terminal. There can be one of these at a time.
Subscription watch_signals(EventLoop& loop,
                           const std::function<void(int signal, bool is_second_ctrl_c)>& callback);

}  // namespace braid
