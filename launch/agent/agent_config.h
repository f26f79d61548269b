// An agent's configuration, and the messages between an agent and the console that started it.
#pragma once

#include "launch/agent/worker_protocol.h"
#include "launch/hosts/hostfile.h"
#include "launch/rendezvous/messages.h"

namespace braid::launch {

struct AgentConfig {
  std::vector<std::string> command;  ///< The workers' arguments, without the program's name.
  std::map<std::string, std::string> variables;
  int slots = 1;
  std::vector<int> devices;
  std::vector<int> rank_counts;  ///< As in `WorkerConfig`.
  bool is_on_terminal = false;
  JobHistory history;  ///< At a job's first start, only the policy is set.

  // A job on one machine leaves the remaining fields empty.
  Node node;
  NodeList hosts;
  std::vector<Endpoint> seeds;
  std::string token;
  std::string rendezvous;
  bool may_create_job = true;
  bool may_change_port = false;
  std::string directory;  ///< The working directory.

  bool is_local() const { return node.name.empty(); }
};

/// A hostfile's nodes, which all listen on one port.
NodeList nodes_of(const std::vector<Host>& hosts, int port);

struct Leave {};

/// The console writes these to the agent's standard input, which keeps the token and the arguments out of any
/// shell. A `Signal` stops the job.
using ConsoleCommand = std::variant<AgentConfig, Signal, Leave, NodeList>;
/// The agent writes these to its standard error, between ordinary lines.
using AgentEvent = std::variant<JobHistory, Notice, Leave, Shutdown>;

/// A message travels as a marker and one line of hexadecimal digits, which ssh and srun pass on unchanged.
std::string to_message_line(const std::string& message);

/// Splits a stream into such messages and ordinary lines.
struct MessageLineSplitter {
  std::function<void(const std::string&)> on_message;
  std::function<void(const std::string&)> on_text;
  std::string unfinished;

  /// An empty piece marks the end of the stream.
  void add(std::string_view piece);
};

}  // namespace braid::launch
