#pragma once

#include <list>
#include <set>

#include "launch/rendezvous/backend.h"
#include "launch/rendezvous/coordinator_server.h"
#include "launch/rendezvous/peer_discovery.h"

namespace braid {

/// Keeps an agent in touch with one coordinator. A node is its own until it finds one of higher standing, and
/// again when it loses that. So no node is special, the halves of a cut cluster each go on, and they merge
/// when they meet.
class Rendezvous {
 public:
  struct Setup {
    Node node;            ///< Port 0 takes a free one.
    std::string address;  ///< To listen on. Without one, the node is the whole job.
    std::string token;
    std::string url;              ///< Of an etcd.
    NodeList hosts;               ///< Those that are expected. They have no ids.
    std::vector<Endpoint> seeds;  ///< Others to ask.
    JobHistory history;
    bool may_create_job = true;    ///< Otherwise it only joins a job that exists.
    bool may_change_port = false;  ///< If its own is in use.
  };

  /// `on_order` is called from the loop.
  Rendezvous(EventLoop& loop, Setup setup, std::function<void(const CoordinatorOrder&)> on_order);

  const Node& node() const { return setup_.node; }
  /// It is passed on if it is news.
  void report(const AgentReport& report);
  void set_hosts(NodeList hosts) { setup_.hosts = std::move(hosts); }
  /// After an `Shutdown`: whether those that follow this node have had theirs, or have had time enough.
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
  std::unique_ptr<CoordinatorServer> server_;  // It has either this or `uplink_`.
  std::unique_ptr<Connection> uplink_;
  Node coordinator_;
  NodeList coordinator_members_;
  Subscription ticks_;
  Subscription heartbeats_;
};

}  // namespace braid
