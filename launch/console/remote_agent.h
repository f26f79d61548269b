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
  RemoteAgent(Loop& loop, Output& output, const RemoteShell& remote_shell, const Assignment& assignment,
              std::function<void(const Bulletin&)> hear);

  void instruct(const Instruction& instruction);
  /// To be called often. Once the agent or its courier has ended, it gives the courier's account of why.
  std::optional<std::string> check();

 private:
  struct Plumbing;
  RemoteAgent(Loop& loop, Output& output, const std::vector<std::string>& command, Plumbing plumbing);
  void flush();
  void take_text(const std::string& line);

  Output& output_;
  std::string program_;
  Process process_;
  Descriptor input_;
  std::string unsent_;
  LineSorter lines_;
  Tap standard_output_;
  Tap standard_error_;
  bool has_answered_ = false;
  std::string couriers_words_;
};

}  // namespace braid
