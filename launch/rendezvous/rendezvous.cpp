#include "launch/rendezvous/rendezvous.h"

#include <algorithm>

#include "launch/net/codec.h"
#include "launch/net/token.h"

namespace braid::launch {
namespace {

// How long a job that could start waits for the rest of its hostfile.
constexpr double gather_seconds = 5;
constexpr double shutdown_grace_seconds = 2;
constexpr size_t max_notices = 200;

std::set<std::string> names_except(const NodeList& nodes, const std::string& name) {
  std::set<std::string> names;
  for (const Node& node : nodes) {
    names.insert(node.name);
  }
  names.erase(name);
  return names;
}

}  // namespace

Rendezvous::Rendezvous(EventLoop& loop, Setup setup, std::function<void(const CoordinatorOrder&)> on_order)
    : loop_(loop),
      setup_(std::move(setup)),
      on_order_(std::move(on_order)),
      discovery_(loop, setup_.address,
                 {.credentials = [this] { return credentials(); },
                  .priority = [this] { return priority(); },
                  .on_coordinator_found =
                      [this](const ElectionPriority& theirs, std::unique_ptr<Connection>& connection) {
                        on_coordinator_found(theirs, connection);
                      }}) {
  if (!setup_.address.empty()) {
    listen();
  }
  backend_ = setup_.url.empty() ? embedded_backend() : etcd_backend(setup_.url, node());
  report_ = {node(), setup_.history};
  become_coordinator(names_except(setup_.hosts, node().name), gather_seconds,
                     "the job's nodes were started again");
  ticks_ = loop.every(0.1, [this] { tick(); });
  heartbeats_ = loop.every(0.25, [this] {
    if (server_) {
      server_->send_heartbeats();
    } else {
      uplink_->send("");
    }
  });
}

void Rendezvous::listen() {
  const Listener::Callbacks callbacks{
      .credentials = [this] { return credentials(); },
      .on_accept = [this](std::unique_ptr<Connection> connection) { accept(std::move(connection)); },
      .on_reject =
          [this](const std::string& address, const Disconnect& why) {
            notify_once(
                fmt::format("{} turned away a connection from {}, as {}", node().name, address, why.reason));
          }};
  int& port = setup_.node.endpoint.port;
  try {
    port = listener_.emplace(loop_, Endpoint{setup_.address, port}, callbacks).port();
  } catch (const Error&) {
    if (!setup_.may_change_port) {
      throw;
    }
    port = listener_.emplace(loop_, Endpoint{setup_.address, 0}, callbacks).port();
  }
}

void Rendezvous::report(const AgentReport& report) {
  if (end_time_ || report == report_) {
    return;
  }
  report_ = report;
  if (server_) {
    server_->on_report(report);
  } else {
    uplink_->send(encode(ToCoordinator(report)));
  }
}

bool Rendezvous::may_close() {
  return end_time_ &&
         (!server_ || server_->followers().empty() || loop_.now() > *end_time_ + shutdown_grace_seconds);
}

void Rendezvous::become_coordinator(std::set<std::string> awaited, double wait_seconds,
                                    const std::string& reason) {
  server_ = std::make_unique<CoordinatorServer>(loop_,
                                                Coordinator::InitialState{.own_id = node().id,
                                                                          .history = report_.history,
                                                                          .awaited = std::move(awaited),
                                                                          .wait_seconds = wait_seconds,
                                                                          .reason = reason},
                                                [this](const CoordinatorOrder& order) { deliver(order); });
  search_for_coordinator(*server_);
  server_->on_report(report_);
}

void Rendezvous::tick() {
  std::erase_if(incoming_,
                [](const auto& connection) { return connection->seconds_since_receive() > gather_seconds; });
  if (server_) {
    for (const Node& follower : server_->followers()) {
      known_nodes_[follower.name] = follower;
    }
  }
  const double limit = report_.history.policy.heartbeat_seconds;
  if (uplink_ && uplink_->seconds_since_receive() > limit) {
    lose_coordinator(fmt::format("nothing has come from it for {} s", limit));
  }
  if (!server_ || end_time_) {
    return;
  }
  search_for_coordinator(*server_);
  server_->tick();
}

void Rendezvous::search_for_coordinator(CoordinatorServer& server) {
  if (!listener_) {
    return;
  }
  const RendezvousBackend::Election election = backend_->poll(known_endpoints());
  holds_lease_ = election.holds_lease;
  discovery_.dial_candidates(election.candidates);
  std::string blocker = handle_dial_failures(server);
  if (blocker.empty()) {
    blocker = election.blocker;
  }
  if (blocker.empty() && !setup_.may_create_job && report_.history.last.number == 0) {
    blocker = "no job has admitted this node yet";
  }
  server.coordinator().set_blocker(blocker);
  // After this process was frozen, the others have probably continued, so allow time to find them.
  server.coordinator().set_start_paused(loop_.has_stalled_within(1.5));
  server.coordinator().set_stepping_down(loop_.now() < step_down_until_);
}

// Returns the reason that no generation may start, if any. A new node that is alone and rejected by its peers
// is misconfigured, and must not train its own copy of the job.
std::string Rendezvous::handle_dial_failures(CoordinatorServer& server) {
  std::string blocker;
  for (const auto& [endpoint, dial_failure] : discovery_.dial_failures()) {
    const auto& [why, since] = dial_failure;
    const double age = loop_.now() - since;
    const std::string text = fmt::format("{} cannot {} {}: {}", node().name,
                                         why.kind == Disconnect::Kind::unreachable ? "reach" : "join",
                                         endpoint.text(), why.reason);
    const bool is_refusal =
        why.kind == Disconnect::Kind::wrong_token || why.kind == Disconnect::Kind::wrong_version;
    if (!has_joined_ && age > 2) {
      notify_once(text);
    }
    if (is_refusal && !has_joined_ && server.coordinator().size() <= 1) {
      blocker = text;
      const bool would_go_alone = report_.history.policy.min_nodes == 1 && age > gather_seconds;
      if ((why.peer_is_established && age > 1) || would_go_alone) {
        deliver(Shutdown{.kind = Shutdown::Kind::refused, .status = 2, .message = text});
      }
    }
    // A known node that has become unreachable is dead, so there is no need to wait for it.
    for (const auto& [name, known] : known_nodes_) {
      if (known.endpoint == endpoint && why.kind == Disconnect::Kind::unreachable) {
        server.coordinator().stop_awaiting(name);
      }
    }
  }
  return blocker;
}

void Rendezvous::on_coordinator_found(const ElectionPriority& theirs,
                                      std::unique_ptr<Connection>& connection) {
  // --master-addr may name this node itself.
  if (!server_ || end_time_ || theirs.node.id == node().id) {
    return;
  }
  if (theirs.is_of_another_job(priority())) {
    return notify_once(
        fmt::format("{} is running another job with this job's token, and is ignored", theirs.node.name));
  }
  if (!theirs.outranks(priority())) {
    return;
  }
  if (!server_->coordinator().is_training()) {
    return follow(theirs.node, std::move(connection));
  }
  step_down_until_ = loop_.now() + 2;
  discovery_.dial_soon(theirs.node.endpoint);
}

void Rendezvous::follow(const Node& coordinator, std::unique_ptr<Connection> connection) {
  server_->redirect_followers({coordinator.endpoint});
  server_.reset();
  discovery_.reset();
  backend_->stand_by();
  holds_lease_ = false;
  step_down_until_ = 0;
  coordinator_ = known_nodes_[coordinator.name] = coordinator;
  coordinator_members_ = {coordinator};
  uplink_ = std::move(connection);
  uplink_->on_disconnect([this](const Disconnect& why) {
    backend_->on_coordinator_lost(coordinator_.endpoint);
    lose_coordinator(why.reason);
  });
  uplink_->on_message([this](const std::string& bytes) {
    dispatch<FromCoordinator>(
        bytes,
        [&](const CoordinatorOrder& order) {
          const auto* notice = std::get_if<Notice>(&order);
          deliver(notice != nullptr ? Notice{notice->text, /*is_relayed=*/true} : order);
        },
        [&](const NodeList& nodes) {
          coordinator_members_ = nodes;
          for (const Node& each : nodes) {
            known_nodes_[each.name] = each;
          }
        },
        [&](const Redirect& redirect) {
          if (redirect.coordinator) {
            discovery_.dial_soon(*redirect.coordinator);
            // It has stepped down, but is still alive, so it stays among the nodes to wait for.
            coordinator_.name.clear();
          } else {
            backend_->on_coordinator_lost(coordinator_.endpoint);
          }
          lose_coordinator(std::nullopt);
        },
        [](const ElectionPriority& /*out of turn*/) {});
  });
  uplink_->send(encode(ToCoordinator(report_)));
}

// `how` is empty if the coordinator left on purpose.
void Rendezvous::lose_coordinator(const std::optional<std::string>& how) {
  if (end_time_) {
    return;
  }
  uplink_.reset();
  std::set<std::string> awaited = names_except(coordinator_members_, node().name);
  if (report_.history.last.number == 0) {
    awaited.merge(names_except(setup_.hosts, node().name));
  }
  awaited.erase(coordinator_.name);
  const std::string loss = fmt::format("lost node {}, as {}", coordinator_.name, how.value_or(""));
  const std::string departure =
      coordinator_.name.empty() ? "other nodes of this job are in reach again" : coordinator_.name + " left";
  if (how && report_.history.traits.can_resume) {
    deliver(Notice{loss});
  }
  become_coordinator(std::move(awaited), report_.history.policy.heartbeat_seconds, how ? loss : departure);
}

void Rendezvous::accept(std::unique_ptr<Connection> connection) {
  const auto position = incoming_.insert(incoming_.end(), std::move(connection));
  (*position)->on_disconnect([this, position](const Disconnect& /*why*/) { incoming_.erase(position); });
  (*position)->on_message([this, position](const std::string& bytes) {
    if (!server_) {
      return (*position)->send(encode(FromCoordinator(Redirect{coordinator_.endpoint})));
    }
    if (end_time_ && !server_->coordinator().has_ended()) {
      return (*position)->send(encode(FromCoordinator(Redirect())));
    }
    dispatch<ToCoordinator>(
        bytes,
        [&](const ElectionPriority& theirs) {
          if (theirs.outranks(priority()) && !theirs.is_of_another_job(priority())) {
            discovery_.dial_soon(theirs.node.endpoint);
          }
          (*position)->send(encode(FromCoordinator(priority())));
        },
        [&](const AgentReport& report) {
          server_->add_follower(std::move(*position), report);
          incoming_.erase(position);
        });
  });
}

// Orders are posted to the loop, so that the agent never acts in the middle of a decision.
void Rendezvous::deliver(const CoordinatorOrder& order) {
  if (end_time_) {
    return;
  }
  has_joined_ |= std::holds_alternative<StartOrder>(order);
  if (std::holds_alternative<Shutdown>(order)) {
    end_time_ = loop_.now();
  }
  loop_.post([this, order, alive = std::weak_ptr(lifetime_)] {
    if (alive.expired()) {
      return;
    }
    if (std::holds_alternative<Shutdown>(order) && server_ && !server_->coordinator().has_ended()) {
      server_->redirect_followers({});
    }
    on_order_(order);
  });
}

void Rendezvous::notify_once(const std::string& text) {
  if (sent_notices_.size() < max_notices && sent_notices_.insert(text).second) {
    deliver(Notice{text});
  }
}

Credentials Rendezvous::credentials() const { return {setup_.token, report_.history.last.number > 0}; }

ElectionPriority Rendezvous::priority() const {
  const JobHistory& history = server_ ? server_->coordinator().history() : report_.history;
  return {.holds_lease = holds_lease_,
          .is_training = server_ && server_->coordinator().is_training(),
          .saved_step = history.last.saved_step,
          .generation = history.last.number,
          .node = node(),
          .job = history.last.number > 0 ? hmac_sha256("", encode(history.traits)) : ""};
}

std::vector<Endpoint> Rendezvous::known_endpoints() const {
  std::map<std::string, Node> nodes = known_nodes_;
  for (const Node& host : setup_.hosts) {
    nodes.emplace(host.name, host);
  }
  nodes.erase(node().name);
  for (const Node& follower : server_ ? server_->followers() : NodeList()) {
    nodes.erase(follower.name);
  }
  // Recent members come first, as a hostfile may list many nodes that are long gone.
  const std::set<std::string> recent = names_except(coordinator_members_, node().name);
  std::vector<std::tuple<bool, int, Endpoint>> ranked;
  ranked.reserve(setup_.seeds.size() + nodes.size());
  for (const Endpoint& seed : setup_.seeds) {
    ranked.emplace_back(false, -1, seed);
  }
  for (const auto& [name, each] : nodes) {
    ranked.emplace_back(!recent.contains(name), each.node_rank, each.endpoint);
  }
  std::ranges::sort(ranked);
  std::vector<Endpoint> endpoints(ranked.size());
  std::ranges::transform(ranked, endpoints.begin(),
                         [](const auto& each) { return std::get<Endpoint>(each); });
  return endpoints;
}

}  // namespace braid::launch
