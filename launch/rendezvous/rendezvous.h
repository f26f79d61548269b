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
    Roster hosts;                 ///< Those that are expected. They have no ids.
    std::vector<Endpoint> seeds;  ///< Others to ask.
    History history;
    bool may_found = true;         ///< Otherwise it only joins a job that exists.
    bool may_change_port = false;  ///< If its own is in use.
  };

  /// `obey` is called from the loop.
  Rendezvous(Loop& loop, Setup setup, std::function<void(const Order&)> obey);

  const Node& node() const { return setup_.node; }
  /// It is passed on if it is news.
  void report(const Report& report);
  void set_hosts(Roster hosts) { setup_.hosts = std::move(hosts); }
  /// After an `Ending`: whether those that follow this node have had theirs, or have had time enough.
  bool may_close();

 private:
  void listen();
  void take_office(std::set<std::string> awaited, double patience_seconds, const std::string& reason);
  void tick();
  void look_around(CoordinatorServer& server);
  std::string heed_setbacks(CoordinatorServer& server);
  void meet(const ElectionPriority& theirs, std::unique_ptr<Connection>& link);
  void follow(const Node& coordinator, std::unique_ptr<Connection> link);
  void lose_coordinator(const std::string& how);
  void answer(std::unique_ptr<Connection> link);
  void pass_on(const Order& order);
  void remark_once(const std::string& text);

  Credentials credentials() const;
  ElectionPriority priority() const;
  std::vector<Endpoint> known_places() const;

  Loop& loop_;
  Setup setup_;
  std::function<void(const Order&)> obey_;
  std::shared_ptr<void> lifetime_ = std::make_shared<int>();
  Report report_;
  std::map<std::string, Node> acquaintances_;  // By name.
  std::set<std::string> remarks_;
  bool has_taken_part_ = false;
  bool is_appointed_ = false;
  double stand_down_until_ = 0;

  std::optional<double> end_time_;

  std::optional<Listener> listener_;
  std::list<std::unique_ptr<Connection>> callers_;
  std::unique_ptr<Directory> directory_;
  PeerDiscovery discovery_;
  std::unique_ptr<CoordinatorServer> server_;  // It has either this or `uplink_`.
  std::unique_ptr<Connection> uplink_;
  Node coordinator_;
  Roster roster_;
  Subscription ticks_;
  Subscription heartbeats_;
};

}  // namespace braid
