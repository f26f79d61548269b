// The two entry points of an agent. Each returns the exit status.
#pragma once

#include "launch/agent/agent_config.h"

namespace braid::launch {

/// Runs an agent that the user has started on this node. It follows edits to the hostfile, if there is one.
int run_agent(const AgentConfig& config, std::optional<HostfileWatch> hostfile = std::nullopt);

/// Runs an agent that a console controls through the standard streams.
int run_agent_for_console();

}  // namespace braid::launch
