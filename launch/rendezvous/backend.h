#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/rendezvous/messages.h"

namespace braid {

/// Where a node that has no coordinator looks for one. No call waits for the network.
class RendezvousBackend {
 public:
  struct Election {
    std::vector<Endpoint> candidates;  ///< Whom to ask, the likeliest first.
    bool holds_lease = false;          ///< This node is to coordinate, whatever the standing of others.
    std::string blocker;               ///< Why it must not start a generation, if it must not.
  };

  virtual ~RendezvousBackend() = default;

  /// Asked all the time while the node follows no other. `known` has the hostfile's nodes and all that it has
  /// met.
  virtual Election poll(const std::vector<Endpoint>& known) = 0;
  /// The node has begun to follow another.
  virtual void stand_by() {}
  /// The coordinator there has closed its connection, so nobody need wait to see if it is alive.
  virtual void on_coordinator_lost(const Endpoint& /*coordinator*/) {}
};

/// The nodes ask each other, and follow the one of the highest standing.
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

}  // namespace braid
