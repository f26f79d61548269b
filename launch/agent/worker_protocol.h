// What an agent and its workers say to each other, over a socket that they inherit.
#pragma once

#include <filesystem>

#include "launch/rendezvous/messages.h"
#include "support/heartbeat.h"

namespace braid {

/// The socket's descriptor.
inline constexpr const char* channel_variable = "BRAID_CHANNEL";

/// What a worker is told as it starts, which may be long before it has a rank.
struct WorkerConfig {
  Interface interface;           ///< Empty if the job has no other node.
  bool speaks_for_node = false;  ///< It is to find the job's identity.
  std::vector<int> rank_counts;  ///< That an elastic job may come to have. Empty for any other.
  std::vector<std::string>
      job_texts;         ///< As the node's first workers found them, so that the user may edit the files.
  FileLists data_files;  ///< As the job's first workers found them. Empty until then.
};

/// What it has found out about its command by then.
struct Findings {
  Traits traits;
  std::string log_folder;  ///< Only training has these three.
  std::vector<std::string> job_texts;
  std::filesystem::perms withheld{};  ///< From the logs.
};

struct Readiness {
  Findings findings;
  std::string address;
};

struct RankAssignment {
  Generation generation;
  int rank = 0;
  std::vector<std::string> addresses;
};

/// A worker passes its signals on, and stops only on those that its agent gives it.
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

}  // namespace braid
