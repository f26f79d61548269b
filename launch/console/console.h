// The console: the process that the user starts to launch a job over ssh or srun.
#pragma once

#include "launch/console/remote_agent.h"

namespace braid::launch {

/// Starts an agent on every host, restarts agents when their hosts come back, and merges their output. It
/// takes no part in training. `base_config` is shared by all agents, and its node holds the port. Returns the
/// exit status.
int run_console(const AgentConfig& base_config, const std::vector<Host>& hosts,
                const RemoteShell& remote_shell, std::optional<HostfileWatch> hostfile);

}  // namespace braid::launch
