#include "launch/rendezvous/coordinator_server.h"

#include "launch/net/codec.h"

namespace braid::launch {
namespace {

// Sending the node list to every node has a quadratic cost, so a long list is sent less often.
constexpr double node_list_seconds_per_node = 0.005;

}  // namespace

CoordinatorServer::CoordinatorServer(EventLoop& loop, Coordinator::InitialState initial,
                                     std::function<void(const CoordinatorOrder&)> on_order)
    : loop_(loop),
      own_id_(initial.own_id),
      on_order_(std::move(on_order)),
      coordinator_(
          std::move(initial),
          {.to_one = [this](const std::string& id, const CoordinatorOrder& order) { send(id, order); },
           .to_all = [this](const CoordinatorOrder& order) { broadcast(order); }},
          loop.now()) {}

void CoordinatorServer::on_report(const AgentReport& report) {
  if (report.node.id == own_id_) {
    own_node_ = report.node;
  }
  coordinator_.on_report(report, loop_.now());
  decide_soon();
}

void CoordinatorServer::add_follower(std::unique_ptr<Connection> connection, const AgentReport& report) {
  const std::string id = report.node.id;
  // A node that reconnects has killed its workers in the meantime.
  coordinator_.on_node_lost(id, "it lost its connection");
  std::erase_if(followers_, [&](const auto& entry) {
    return entry.second.is_silent && entry.second.report.node.name == report.node.name;
  });
  connection->on_disconnect([this, id](const Disconnect& why) {
    followers_.erase(id);
    node_list_changed_ = true;
    coordinator_.on_node_lost(id, why.reason);
    decide_soon();
  });
  connection->on_message([this, id](const std::string& bytes) {
    dispatch<ToCoordinator>(
        bytes, [&](const AgentReport& next) { on_report(followers_.at(id).report = next); },
        [](const ElectionPriority& /*out of turn*/) {});
  });
  followers_[id] = {std::move(connection), report};
  node_list_changed_ = true;
  on_report(report);
}

void CoordinatorServer::tick() {
  const double limit = coordinator_.history().policy.heartbeat_seconds;
  for (auto& [id, follower] : followers_) {
    const bool is_silent = follower.connection->seconds_since_receive() > limit;
    if (std::exchange(follower.is_silent, is_silent) == is_silent) {
      continue;
    }
    node_list_changed_ = true;
    if (is_silent) {
      coordinator_.on_node_lost(id, fmt::format("nothing has come from it for {} s", limit));
    } else {
      coordinator_.on_report(follower.report, loop_.now());
    }
  }
  if (loop_.now() >= node_list_due_) {
    send_node_list();
  }
  coordinator_.decide(loop_.now());
}

void CoordinatorServer::send_node_list() {
  if (!std::exchange(node_list_changed_, false)) {
    return;
  }
  NodeList nodes = followers();
  node_list_due_ = loop_.now() + node_list_seconds_per_node * static_cast<double>(nodes.size());
  if (own_node_) {
    nodes.push_back(*own_node_);
  }
  const std::string bytes = encode(FromCoordinator(nodes));
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent) {
      follower.connection->send(bytes);
    }
  }
}

void CoordinatorServer::send_heartbeats() {
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent) {
      follower.connection->send("");
    }
  }
}

void CoordinatorServer::redirect_followers(const Redirect& redirect) {
  for (const auto& [id, follower] : followers_) {
    follower.connection->send(encode(FromCoordinator(redirect)));
  }
}

NodeList CoordinatorServer::followers() const {
  NodeList nodes;
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent) {
      nodes.push_back(follower.report.node);
    }
  }
  return nodes;
}

void CoordinatorServer::send(const std::string& id, const CoordinatorOrder& order) {
  // Nodes that train together must know each other's addresses, even if this node dies immediately.
  if (std::holds_alternative<StartOrder>(order)) {
    send_node_list();
  }
  if (id == own_id_) {
    return on_order_(order);
  }
  if (followers_.contains(id)) {
    followers_.at(id).connection->send(encode(FromCoordinator(order)));
  }
}

void CoordinatorServer::broadcast(const CoordinatorOrder& order) {
  on_order_(order);
  const std::string bytes = encode(FromCoordinator(order));
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent || std::holds_alternative<Shutdown>(order)) {
      follower.connection->send(bytes);
    }
  }
}

// One decision covers all the reports that arrive together.
void CoordinatorServer::decide_soon() {
  if (decision_) {
    return;
  }
  decision_ = loop_.every(0.002, [this] {
    decision_.reset();
    coordinator_.decide(loop_.now());
  });
}

}  // namespace braid::launch
