// The elastic rendezvous: leader election among the agents, and failover when the coordinator is lost.
#pragma once

#include <list>
#include <set>

#include "launch/rendezvous/backend.h"
#include "launch/rendezvous/coordinator_server.h"
#include "launch/rendezvous/peer_discovery.h"

namespace braid::launch {

/// Keeps an agent connected to one coordinator. A node coordinates itself until it finds a coordinator with a
/// higher priority, and again if it loses that one. No node is special, so the halves of a partitioned
/// cluster each continue, and merge when they reconnect.
class Rendezvous {
 public:
  struct Setup {
    Node node;            ///< Port 0 takes a free one.
    std::string address;  ///< The address to listen on. Without one, this node is the whole job.
    std::string token;
    std::string url;              ///< The etcd URL, or empty for the embedded back end.
    NodeList hosts;               ///< The expected nodes. They have no ids.
    std::vector<Endpoint> seeds;  ///< Further addresses to contact.
    JobHistory history;
    bool may_create_job = true;    ///< Otherwise it only joins a job that exists.
    bool may_change_port = false;  ///< It takes a free port if its own is in use.
  };

  /// `on_order` is called from the loop.
  Rendezvous(EventLoop& loop, Setup setup, std::function<void(const CoordinatorOrder&)> on_order);

  const Node& node() const { return setup_.node; }
  /// Sends the report to the coordinator if it has changed.
  void report(const AgentReport& report);
  void set_hosts(NodeList hosts) { setup_.hosts = std::move(hosts); }
  /// After a `Shutdown`: whether this node's followers have disconnected, or the grace period is over.
  bool may_close();

 private:
  void listen();
  void become_coordinator(std::set<std::string> awaited, double wait_seconds, const std::string& reason);
  void tick();
  void search_for_coordinator(CoordinatorServer& server);
  std::string handle_dial_failures(CoordinatorServer& server);
  void on_coordinator_found(const ElectionPriority& theirs, std::unique_ptr<Connection>& connection);
  void follow(const Node& coordinator, std::unique_ptr<Connection> connection);
  void lose_coordinator(const std::optional<std::string>& how);
  void accept(std::unique_ptr<Connection> connection);
  void deliver(const CoordinatorOrder& order);
  void notify_once(const std::string& text);

  Credentials credentials() const;
  ElectionPriority priority() const;
  std::vector<Endpoint> known_endpoints() const;

  EventLoop& loop_;
  Setup setup_;
  std::function<void(const CoordinatorOrder&)> on_order_;
  std::shared_ptr<void> lifetime_ = std::make_shared<int>();
  AgentReport report_;
  std::map<std::string, Node> known_nodes_;  // By name.
  std::set<std::string> sent_notices_;
  bool has_joined_ = false;
  bool holds_lease_ = false;
  double step_down_until_ = 0;

  std::optional<double> end_time_;

  std::optional<Listener> listener_;
  std::list<std::unique_ptr<Connection>> incoming_;
  std::unique_ptr<RendezvousBackend> backend_;
  PeerDiscovery discovery_;
  std::unique_ptr<CoordinatorServer> server_;  // Exactly one of this and `uplink_` is set.
  std::unique_ptr<Connection> uplink_;
  Node coordinator_;
  NodeList coordinator_members_;
  Subscription ticks_;
  Subscription heartbeats_;
};

}  // namespace braid::launch
