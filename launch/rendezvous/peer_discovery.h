// The search for another coordinator.
#pragma once

#include <map>

#include "launch/net/connection.h"
#include "launch/rendezvous/messages.h"

namespace braid::launch {

/// Connects to other nodes, a few at a time and with exponential backoff, to find a coordinator with a higher
/// priority.
class PeerDiscovery {
 public:
  struct Callbacks {
    std::function<Credentials()> credentials;
    std::function<ElectionPriority()> priority;
    /// It may take ownership of the connection.
    std::function<void(const ElectionPriority&, std::unique_ptr<Connection>&)> on_coordinator_found;
  };

  /// How every attempt to reach a peer has failed since some time.
  struct DialFailure {
    Disconnect why;
    double since = 0;
  };

  PeerDiscovery(EventLoop& loop, std::string source_address, Callbacks callbacks);

  void dial_candidates(const std::vector<Endpoint>& candidates);
  /// This peer is dialled first, whether or not it is a candidate.
  void dial_soon(const Endpoint& endpoint);
  /// Closes all connections, and forgets all peers.
  void reset() { peers_.clear(); }

  std::map<Endpoint, DialFailure> dial_failures() const;

 private:
  struct Peer {
    std::unique_ptr<Connection> connection;
    double due = 0;
    double pause = 0;
    bool is_urgent = false;
    std::optional<DialFailure> dial_failure;
  };

  void dial(const Endpoint& endpoint, Peer& peer);
  void disconnect(const Endpoint& endpoint, const std::optional<Disconnect>& why);

  EventLoop& loop_;
  std::string source_address_;
  Callbacks callbacks_;
  std::map<Endpoint, Peer> peers_;
};

}  // namespace braid::launch
