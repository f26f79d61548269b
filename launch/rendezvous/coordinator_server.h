// The network side of a coordinator.
#pragma once

#include "launch/net/connection.h"
#include "launch/rendezvous/coordinator.h"
#include "launch/rendezvous/messages.h"

namespace braid::launch {

/// A coordinator, with its connections to the nodes that follow it.
class CoordinatorServer {
 public:
  /// `on_order` takes the orders for this node's own agent.
  CoordinatorServer(EventLoop& loop, Coordinator::InitialState initial,
                    std::function<void(const CoordinatorOrder&)> on_order);

  Coordinator& coordinator() { return coordinator_; }
  void on_report(const AgentReport& report);
  /// Takes over the connection of a node that has sent its first report.
  void add_follower(std::unique_ptr<Connection> connection, const AgentReport& report);
  /// Detects heartbeat timeouts, and lets the coordinator act on its own timers.
  void tick();
  void send_heartbeats();
  /// Tells all followers to look for another coordinator.
  void redirect_followers(const Redirect& redirect);

  /// The followers whose heartbeats are arriving.
  NodeList followers() const;

 private:
  // A silent follower's connection stays open, so that it learns of the job's end if it resumes.
  struct Follower {
    std::unique_ptr<Connection> connection;
    AgentReport report;
    bool is_silent = false;
  };

  void send(const std::string& id, const CoordinatorOrder& order);
  void broadcast(const CoordinatorOrder& order);
  void send_node_list();
  void decide_soon();

  EventLoop& loop_;
  std::string own_id_;
  std::function<void(const CoordinatorOrder&)> on_order_;
  Coordinator coordinator_;
  std::map<std::string, Follower> followers_;  // By node id.
  std::optional<Node> own_node_;
  bool node_list_changed_ = false;
  double node_list_due_ = 0;
  Subscription decision_;
};

}  // namespace braid::launch
