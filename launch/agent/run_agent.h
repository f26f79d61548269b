// The ways in which an agent is run. Each returns the exit status.
#pragma once

#include "launch/agent/agent_config.h"

namespace braid {

/// For a user who has started it on this node. It follows the edits to the hostfile, if there is one.
int run_agent(const AgentConfig& config, std::optional<HostfileWatch> hostfile = std::nullopt);

/// For a console at the other end of its standard streams.
int run_agent_for_console();

}  // namespace braid
