// The console's side of an agent on another host.
#pragma once

#include "launch/agent/agent_config.h"
#include "launch/agent/output.h"
#include "launch/agent/process.h"

namespace braid::launch {

/// How a console starts a program on a host.
struct RemoteShell {
  bool uses_srun = false;
  std::vector<std::string> ssh = {"ssh"};
  std::map<std::string, int> components;  ///< Each host's component of a heterogeneous Slurm job.

  std::vector<std::string> agent_command(const std::string& host) const;
  /// The address at which other nodes reach a host. An alias is looked up in ssh's configuration.
  std::string address_of(const std::string& host) const;
};

/// One agent that the console has started through ssh or srun.
class RemoteAgent {
 public:
  RemoteAgent(EventLoop& loop, AgentOutput& output, const RemoteShell& remote_shell,
              const AgentConfig& config, std::function<void(const AgentEvent&)> on_event);

  void send(const ConsoleCommand& command);
  /// Call it often. Once the ssh, srun or agent process has exited, it returns the reason.
  std::optional<std::string> check();

 private:
  struct Pipes;
  RemoteAgent(EventLoop& loop, AgentOutput& output, const std::vector<std::string>& command, Pipes pipes);
  void flush();
  void on_text(const std::string& line);

  AgentOutput& output_;
  std::string program_;
  Process process_;
  OwnedDescriptor input_;
  std::string unsent_;
  MessageLineSplitter lines_;
  PipeReader standard_output_;
  PipeReader standard_error_;
  bool has_answered_ = false;
  std::string shell_output_;
};

}  // namespace braid::launch
