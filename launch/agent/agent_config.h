// What an agent is started with, and what it says to a console that has started it from afar.
#pragma once

#include "launch/agent/worker_protocol.h"
#include "launch/hosts/hostfile.h"
#include "launch/rendezvous/messages.h"

namespace braid {

struct AgentConfig {
  std::vector<std::string> command;  ///< For the workers, without the program.
  std::map<std::string, std::string> variables;
  int slots = 1;
  std::vector<int> devices;
  std::vector<int> rank_counts;  ///< As in `WorkerConfig`.
  bool is_on_terminal = false;
  JobHistory history;  ///< It has at least the rules.

  // A local job has none of the rest.
  Node node;
  NodeList hosts;
  std::vector<Endpoint> seeds;
  std::string token;
  std::string rendezvous;
  bool may_create_job = true;
  bool may_change_port = false;
  std::string directory;  ///< To work in.

  bool is_local() const { return node.name.empty(); }
};

/// A hostfile's nodes, which all listen on one port.
NodeList nodes_of(const std::vector<Host>& hosts, int port);

struct Leave {};

/// A console writes these to the agent's standard input, which keeps the token and the arguments out of any
/// shell. A signal stops the job.
using ConsoleCommand = std::variant<AgentConfig, Signal, Leave, NodeList>;
/// The agent writes these among its standard error.
using AgentEvent = std::variant<JobHistory, Notice, Leave, Shutdown>;

/// Messages travel as lines of hexadecimal digits after a mark, which pass through ssh and srun unharmed.
std::string to_message_line(const std::string& message);

/// Sorts a stream into such messages and other lines.
struct MessageLineSplitter {
  std::function<void(const std::string&)> on_message;
  std::function<void(const std::string&)> on_text;
  std::string unfinished;

  /// An empty piece is the end.
  void add(std::string_view piece);
};

}  // namespace braid
