// The rendezvous back ends, embedded and etcd, which decide where a node looks for its coordinator.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/rendezvous/messages.h"

namespace braid::launch {

/// No call waits for the network.
class RendezvousBackend {
 public:
  struct Election {
    std::vector<Endpoint> candidates;  ///< The nodes to contact, the most likely coordinator first.
    bool holds_lease = false;          ///< etcd has elected this node, which overrides all other priorities.
    std::string blocker;               ///< If it is not empty, why this node must not start a generation.
  };

  virtual ~RendezvousBackend() = default;

  /// Called repeatedly while the node follows no other. `known` holds the hostfile's nodes and all that it
  /// has seen.
  virtual Election poll(const std::vector<Endpoint>& known) = 0;
  /// The node has begun to follow another.
  virtual void stand_by() {}
  /// That coordinator has closed its connection, so there is no need to wait for its lease to expire.
  virtual void on_coordinator_lost(const Endpoint& /*coordinator*/) {}
};

/// The nodes contact each other, and follow the one with the highest `ElectionPriority`.
std::unique_ptr<RendezvousBackend> embedded_backend();

/// The coordinator is whoever holds a key in etcd. The URL is etcd://HOST:PORT[,HOST:PORT...][/JOB], or
/// etcds://.
std::unique_ptr<RendezvousBackend> etcd_backend(const std::string& url, const Node& own);

struct EtcdUrl {
  bool uses_tls = false;
  std::vector<Endpoint> servers;
  std::string job;
};

EtcdUrl parse_etcd_url(const std::string& url);

}  // namespace braid::launch
