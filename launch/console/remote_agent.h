#pragma once

#include "launch/agent/agent_config.h"
#include "launch/agent/output.h"
#include "launch/agent/process.h"

namespace braid {

/// How a console starts a program on a host.
struct RemoteShell {
  bool uses_srun = false;
  std::vector<std::string> ssh = {"ssh"};
  std::map<std::string, int> components;  ///< Of a heterogeneous Slurm job, by host.

  std::vector<std::string> agent_command(const std::string& host) const;
  /// Where other nodes reach a host. A name that only ssh knows is looked up in its configuration.
  std::string address_of(const std::string& host) const;
};

/// One agent that a console has started, by way of ssh or srun.
class RemoteAgent {
 public:
  RemoteAgent(EventLoop& loop, AgentOutput& output, const RemoteShell& remote_shell,
              const AgentConfig& config, std::function<void(const AgentEvent&)> on_event);

  void send(const ConsoleCommand& command);
  /// To be called often. Once the agent or its courier has ended, it gives the courier's account of why.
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

}  // namespace braid
