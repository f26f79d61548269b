#pragma once

#include "launch/console/remote_agent.h"

namespace braid {

/// Starts an agent on every host, starts them again as they come back, and shows their output as one stream.
/// It has no part in the job itself. `base_config` is the assignment of all, with the port in its node.
/// Returns the exit status.
int run_console(const AgentConfig& base_config, const std::vector<Host>& hosts,
                const RemoteShell& remote_shell, std::optional<HostfileWatch> hostfile);

}  // namespace braid
