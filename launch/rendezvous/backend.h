#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/rendezvous/messages.h"

namespace braid {

/// Where a node that has no coordinator looks for one. No call waits for the network.
class Directory {
 public:
  struct Advice {
    std::vector<Endpoint> leads;  ///< Whom to ask, the likeliest first.
    bool is_appointed = false;    ///< This node is to coordinate, whatever the standing of others.
    std::string obstacle;         ///< Why it must not start a generation, if it must not.
  };

  virtual ~Directory() = default;

  /// Asked all the time while the node follows no other. `known` has the hostfile's nodes and all that it has
  /// met.
  virtual Advice advise(const std::vector<Endpoint>& known) = 0;
  /// The node has begun to follow another.
  virtual void stand_by() {}
  /// The coordinator there has closed its connection, so nobody need wait to see if it is alive.
  virtual void note_gone(const Endpoint& /*coordinator*/) {}
};

/// The nodes ask each other, and follow the one of the highest standing.
std::unique_ptr<Directory> embedded_directory();

/// The coordinator is whoever holds a key in etcd. The URL is etcd://HOST:PORT[,HOST:PORT...][/JOB], or
/// etcds://.
std::unique_ptr<Directory> etcd_directory(const std::string& url, const Node& own);

struct EtcdUrl {
  bool uses_tls = false;
  std::vector<Endpoint> servers;
  std::string job;
};

EtcdUrl parse_etcd_url(const std::string& url);

}  // namespace braid
