#pragma once

#include "launch/net/connection.h"
#include "launch/rendezvous/coordinator.h"
#include "launch/rendezvous/messages.h"

namespace braid {

/// A coordinator, with its links to the nodes that follow it.
class CoordinatorServer {
 public:
  /// `obey` takes the orders for this node's own agent.
  CoordinatorServer(Loop& loop, Coordinator::Beginning beginning, std::function<void(const Order&)> obey);

  Coordinator& coordinator() { return coordinator_; }
  void hear(const Report& report);
  /// Takes over the link of a node that has sent its first report.
  void enrol(std::unique_ptr<Connection> link, const Report& report);
  /// Finds those that have fallen silent, and acts on the passing of time.
  void tick();
  void send_heartbeats();
  /// Sends all to look for another coordinator.
  void refer(const Referral& referral);

  /// Those that are in touch.
  Roster followers() const;

 private:
  // The link of a silent one stays open, so that it hears of the job's end if it wakes.
  struct Follower {
    std::unique_ptr<Connection> link;
    Report report;
    bool is_silent = false;
  };

  void send(const std::string& id, const Order& order);
  void broadcast(const Order& order);
  void share_roster();
  void decide_soon();

  Loop& loop_;
  std::string own_id_;
  std::function<void(const Order&)> obey_;
  Coordinator coordinator_;
  std::map<std::string, Follower> followers_;  // By node id.
  std::optional<Node> own_node_;
  bool has_new_roster_ = false;
  double roster_due_ = 0;
  Subscription decision_;
};

}  // namespace braid
