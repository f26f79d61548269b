// What agents and their coordinator say to each other. A change here raises `protocol_version`.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "launch/net/address.h"
#include "support/generation.h"
#include "support/machine.h"

namespace braid {

inline constexpr int no_limit = INT32_MAX;

/// A busy rank may go without progress for so many times as long as an idle one.
inline constexpr double stall_timeout_factor = 10;

struct Node {
  std::string name;
  std::string id;  ///< Of this run of its agent.
  Endpoint endpoint;
  int node_rank = no_limit;  ///< Its place in the hostfile. Ranks are numbered in the order of the seats.

  bool operator==(const Node&) const = default;
};

/// A node's name for a message. In a job on one machine, `Node::name` is empty.
inline std::string display_name(const std::string& node) { return node.empty() ? node_name() : node; }

/// The flags of `braid launch` that hold for the whole job.
struct LaunchPolicy {
  int min_nodes = 1;
  int max_nodes = 1;
  int max_restarts = 0;
  double wait_seconds = 600;
  double heartbeat_seconds = 3;
  double stuck_seconds = 60;

  bool is_elastic() const { return min_nodes < max_nodes; }
  bool operator==(const LaunchPolicy&) const = default;
};

/// What a node's workers say of the command that they were given.
struct Traits {
  std::map<std::string, std::string> identity;  ///< What all nodes must have alike.
  bool can_resume = false;
  bool is_node_local = false;  ///< It may be, at least.
  FileLists data_files;

  bool operator==(const Traits&) const = default;
};

bool operator==(const Generation& left, const Generation& right);

/// All that must outlive a coordinator. Every agent keeps a copy.
struct JobHistory {
  LaunchPolicy policy;
  Generation last;  ///< The newest that was started.
  Traits traits;    ///< Settled with the first.
  std::vector<std::string>
      state_holders;  ///< The nodes that trained last, or have been handed the state since.
  std::vector<std::string> spares;
  int restarts = 0;
  std::map<std::string, int> failures;  ///< By node.
  int stop_signal = 0;

  bool operator==(const JobHistory&) const = default;
};

/// How a worker has ended.
struct WorkerOutcome {
  enum class Kind {
    done,
    peer_failure,      ///< Of another's end.
    stopped,           ///< As it was told to.
    failure,           ///< Which another try may cure.
    needs_more_nodes,  ///< More nodes may cure it.
    fatal,
  };

  Kind kind = Kind::done;
  int status = 0;
  std::string message;
  bool is_agreed = false;  ///< All ranks have it, so no node is to blame.
  bool is_hang = false;

  bool operator==(const WorkerOutcome&) const = default;
};

/// Where a rank has come to a halt.
struct StallLocation {
  int rank = 0;
  std::string activity;
  bool is_waiting = false;
  std::vector<int> awaited;

  bool operator==(const StallLocation&) const = default;
};

/// The order to leave.
struct Shutdown {
  enum class Kind {
    job_ended,  ///< It is over.
    timeout,    ///< These nodes have waited in vain. Others may be training.
    left,       ///< This node was asked to.
    refused,    ///< This node cannot take part.
  };

  Kind kind = Kind::job_ended;
  int status = 0;
  std::string message;

  bool operator==(const Shutdown&) const = default;
};

/// Workers that have checked the job, and wait to be told their ranks.
struct StandbyWorkers {
  std::string id;
  Traits traits;
  std::vector<std::string> addresses;  ///< On the wire, one for each.
  bool was_given_files = false;  ///< They were told the job's data files, and did not look for their own.

  /// They have looked, and found other files. Their agent then replaces them.
  bool is_outdated(const Traits& jobs) const {
    return !was_given_files && !jobs.data_files.empty() && traits.data_files != jobs.data_files;
  }
  bool operator==(const StandbyWorkers&) const = default;
};

/// The whole of an agent's state, sent whenever it changes.
struct AgentReport {
  Node node;
  JobHistory history;
  std::optional<StandbyWorkers> standby;
  std::optional<Shutdown> startup_failure;  ///< Why it will never have one.
  bool is_leaving = false;
  int stop_signal = 0;

  std::string generation;  ///< The id of the last that it was told to start. The rest is about that one.
  bool is_working = false;
  bool has_begun = false;
  bool is_stalled = false;  ///< No worker has made any progress for very long.
  std::vector<WorkerOutcome> outcomes;
  std::vector<StallLocation> stall_locations;

  bool operator==(const AgentReport&) const = default;
};

/// The coordinator's state, sent whenever it changes.
struct CoordinatorView {
  JobHistory history;
  std::string running;  ///< A generation's id. The workers of any other are to be killed.
  int halt_signal = 0;  ///< The signal that they are to save and stop on.

  bool operator==(const CoordinatorView&) const = default;
};

struct StartOrder {
  Generation generation;
  std::string standby;  ///< Its id.
  int first_rank = 0;
  std::vector<std::string> addresses;  ///< By rank.
};

/// A line for the user.
struct Notice {
  std::string text;
  bool is_relayed = false;  ///< It comes from another node's coordinator.
};

using CoordinatorOrder = std::variant<CoordinatorView, StartOrder, Notice, Shutdown>;

/// A coordinator's claim to lead, when two meet.
struct ElectionPriority {
  bool holds_lease = false;
  bool is_training = false;
  int64_t saved_step = 0;
  int64_t generation = 0;
  Node node;
  std::string job;  ///< A digest of its traits, once they are settled.

  bool outranks(const ElectionPriority& other) const {
    return std::tie(holds_lease, is_training, saved_step, generation, other.node.node_rank, other.node.id) >
           std::tie(other.holds_lease, other.is_training, other.saved_step, other.generation, node.node_rank,
                    node.id);
  }
  bool is_of_another_job(const ElectionPriority& other) const {
    return !job.empty() && !other.job.empty() && job != other.job;
  }
};

/// From a node that does not coordinate, or does so no longer.
struct Redirect {
  std::optional<Endpoint> coordinator;
};

/// Who else there is to ask, should the coordinator go.
using NodeList = std::vector<Node>;

/// A caller first gives its standing, and is answered with a standing or a referral. If it then reports, it
/// follows.
using ToCoordinator = std::variant<ElectionPriority, AgentReport>;
using FromCoordinator = std::variant<ElectionPriority, Redirect, NodeList, CoordinatorOrder>;

}  // namespace braid
