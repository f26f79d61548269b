// The messages between agents and their coordinator. launch/codec.cpp lists their fields. Any change here
// must raise `protocol_version`.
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

namespace braid::launch {

inline constexpr int no_limit = INT32_MAX;

/// A busy rank may go without progress for this multiple of --stuck-timeout.
inline constexpr double stall_timeout_factor = 10;

struct Node {
  std::string name;
  std::string id;  ///< It is new each time that the agent starts.
  Endpoint endpoint;
  int node_rank = no_limit;  ///< Its index in the hostfile. Ranks are numbered in this order.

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

/// The properties of a node's command, as its workers report them.
struct JobTraits {
  std::map<std::string, std::string> identity;  ///< Settings and digests that all nodes must agree on.
  bool can_resume = false;
  bool is_node_local = false;  ///< Its checkpoints may be on node-local disks.
  bool has_bucket = false;     ///< It uploads them in the background.
  FileLists data_files;

  bool operator==(const JobTraits&) const = default;
};

/// The state that must outlive a coordinator. Every agent keeps a copy.
struct JobHistory {
  LaunchPolicy policy;
  Generation last;                         ///< The latest generation that was started.
  JobTraits traits;                        ///< Fixed when the first generation starts.
  std::vector<std::string> state_holders;  ///< The nodes that trained last, or have received the state since.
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
    peer_failure,      ///< It ended because another rank did.
    stopped,           ///< It stopped on a signal, as requested.
    failure,           ///< A restart may fix it.
    needs_more_nodes,  ///< More nodes may fix it.
    fatal,
  };

  Kind kind = Kind::done;
  int status = 0;
  std::string message;
  bool is_agreed = false;  ///< All ranks raised the same error, so no node is at fault.
  bool is_hang = false;

  bool operator==(const WorkerOutcome&) const = default;
};

/// What a rank that makes no progress is doing.
struct StallLocation {
  int rank = 0;
  std::string activity;
  bool is_waiting = false;
  std::vector<int> awaited;

  bool operator==(const StallLocation&) const = default;
};

/// The order for an agent to exit.
struct Shutdown {
  enum class Kind {
    job_ended,  ///< The job has finished, failed or been stopped.
    timeout,    ///< --wait-timeout expired on these nodes. Others may be training.
    left,       ///< This node was asked to leave.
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
  JobTraits traits;
  std::vector<std::string> addresses;  ///< Each worker's transport address.
  bool was_given_files = false;        ///< They were given the job's data files, and did not search for them.

  /// Whether they found other data files than the job's. Their agent then replaces them.
  bool is_outdated(const JobTraits& jobs) const {
    return !was_given_files && !jobs.data_files.empty() && traits.data_files != jobs.data_files;
  }
  bool operator==(const StandbyWorkers&) const = default;
};

/// An agent's complete state, sent whenever it changes.
struct AgentReport {
  Node node;
  JobHistory history;
  std::optional<StandbyWorkers> standby;
  std::optional<Shutdown> startup_failure;  ///< Why it cannot start standby workers.
  bool is_leaving = false;
  int stop_signal = 0;

  /// The id of the last generation that it was told to start. The remaining fields are about that one.
  std::string generation;
  bool is_working = false;
  bool has_begun = false;
  bool is_stalled = false;  ///< No worker has made progress within the stall timeout.
  std::vector<WorkerOutcome> outcomes;
  std::vector<StallLocation> stall_locations;

  bool operator==(const AgentReport&) const = default;
};

/// The coordinator's state, sent whenever it changes.
struct CoordinatorView {
  JobHistory history;
  std::string running;  ///< The running generation's id. Workers of any other must be killed.
  int halt_signal = 0;  ///< If not 0, the signal on which the workers must save a checkpoint and stop.

  bool operator==(const CoordinatorView&) const = default;
};

struct StartOrder {
  Generation generation;
  std::string standby;  ///< The id of the standby workers to start.
  int first_rank = 0;
  std::vector<std::string> addresses;  ///< By rank.
};

/// A line for the user.
struct Notice {
  std::string text;
  bool is_relayed = false;  ///< It comes from another node's coordinator.
};

using CoordinatorOrder = std::variant<CoordinatorView, StartOrder, Notice, Shutdown>;

/// When two coordinators find each other, the one with the lower priority follows the other.
struct ElectionPriority {
  bool holds_lease = false;
  bool is_training = false;
  int64_t saved_step = 0;
  int64_t generation = 0;
  Node node;
  std::string job;  ///< A digest of its traits, once they are fixed.

  bool outranks(const ElectionPriority& other) const {
    return std::tie(holds_lease, is_training, saved_step, generation, other.node.node_rank, other.node.id) >
           std::tie(other.holds_lease, other.is_training, other.saved_step, other.generation, node.node_rank,
                    node.id);
  }
  bool is_of_another_job(const ElectionPriority& other) const {
    return !job.empty() && !other.job.empty() && job != other.job;
  }
};

/// The reply of a node that is not, or is no longer, a coordinator.
struct Redirect {
  std::optional<Endpoint> coordinator;
};

/// A coordinator sends its members, so that they can find each other if it is lost.
using NodeList = std::vector<Node>;

/// The connecting node sends its priority, and receives a priority or a redirect. By then sending a report,
/// it becomes a follower.
using ToCoordinator = std::variant<ElectionPriority, AgentReport>;
using FromCoordinator = std::variant<ElectionPriority, Redirect, NodeList, CoordinatorOrder>;

}  // namespace braid::launch
