// The messages between an agent and its workers, which travel over an inherited socket. launch/codec.cpp
// lists their fields.
#pragma once

#include <filesystem>

#include "launch/rendezvous/messages.h"
#include "support/heartbeat.h"

namespace braid::launch {

/// The environment variable that holds the socket's descriptor.
inline constexpr const char* channel_variable = "BRAID_CHANNEL";

/// Sent to a worker when it starts, which may be long before it has a rank.
struct WorkerConfig {
  Interface interface;           ///< Empty if the job has no other node.
  bool is_node_leader = false;   ///< This worker computes the job's identity for its node.
  std::vector<int> rank_counts;  ///< The world sizes that an elastic job may reach. Empty for other jobs.
  /// As the node's first workers read them, so later edits have no effect.
  std::vector<std::string> job_texts;
  FileLists data_files;  ///< As the job's first workers found them. Empty until then.
};

/// What a worker learns from checking its command, before it has a rank.
struct PreflightResult {
  JobTraits traits;
  std::string log_folder;  ///< Only training sets this and the following fields.
  std::vector<std::string> job_texts;
  std::filesystem::perms withheld{};  ///< The permissions that log files must not have.
};

struct Readiness {
  PreflightResult findings;
  std::string address;
};

struct RankAssignment {
  Generation generation;
  int rank = 0;
  std::vector<std::string> addresses;
};

/// A worker forwards its signals to the agent, and stops only on those that the agent sends back.
struct Signal {
  int number = 0;
};

using ToWorker = std::variant<WorkerConfig, RankAssignment, Signal>;
using FromWorker = std::variant<Readiness, Heartbeat, Signal, WorkerOutcome>;

// Under srun and torchrun there is no agent. Workers send the rest to each other: see `StaticRendezvous`.

/// Where the host rank listens, and the token that it requires.
struct HostContact {
  Endpoint endpoint;
  std::string token;
};

/// Sent to the host rank.
struct RankRegistration {
  int rank = -1;
  std::string address;
};

/// The host rank's reply, once every rank has registered.
struct RankTable {
  int host_rank = 0;
  std::vector<std::string> addresses;  ///< By rank.
};

}  // namespace braid::launch
