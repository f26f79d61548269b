#include "launch/rendezvous/coordinator_server.h"

#include "launch/net/codec.h"

namespace braid {
namespace {

// The cost of a roster grows as the square of its size, so a large one goes out less often.
constexpr double roster_seconds_per_node = 0.005;

}  // namespace

CoordinatorServer::CoordinatorServer(Loop& loop, Coordinator::Beginning beginning,
                                     std::function<void(const Order&)> obey)
    : loop_(loop),
      own_id_(beginning.own_id),
      obey_(std::move(obey)),
      coordinator_(std::move(beginning),
                   {[this](const std::string& id, const Order& order) { send(id, order); },
                    [this](const Order& order) { broadcast(order); }},
                   loop.now()) {}

void CoordinatorServer::hear(const Report& report) {
  if (report.node.id == own_id_) {
    own_node_ = report.node;
  }
  coordinator_.hear(report, loop_.now());
  decide_soon();
}

void CoordinatorServer::enrol(std::unique_ptr<Connection> link, const Report& report) {
  const std::string id = report.node.id;
  // One that comes again has lost touch, and has killed its workers.
  coordinator_.lose(id, "it lost touch");
  std::erase_if(followers_, [&](const auto& entry) {
    return entry.second.is_silent && entry.second.report.node.name == report.node.name;
  });
  link->on_break([this, id](const Break& why) {
    followers_.erase(id);
    has_new_roster_ = true;
    coordinator_.lose(id, why.reason);
    decide_soon();
  });
  link->on_message([this, id](const std::string& bytes) {
    dispatch<Upward>(
        bytes, [&](const Report& next) { hear(followers_.at(id).report = next); },
        [](const ElectionPriority& /*out of turn*/) {});
  });
  followers_[id] = {std::move(link), report};
  has_new_roster_ = true;
  hear(report);
}

void CoordinatorServer::tick() {
  const double limit = coordinator_.history().rules.heartbeat_seconds;
  for (auto& [id, follower] : followers_) {
    const bool is_silent = follower.link->silence() > limit;
    if (std::exchange(follower.is_silent, is_silent) == is_silent) {
      continue;
    }
    has_new_roster_ = true;
    if (is_silent) {
      coordinator_.lose(id, fmt::format("nothing has come from it for {} s", limit));
    } else {
      coordinator_.hear(follower.report, loop_.now());
    }
  }
  if (loop_.now() >= roster_due_) {
    share_roster();
  }
  coordinator_.decide(loop_.now());
}

void CoordinatorServer::share_roster() {
  if (!std::exchange(has_new_roster_, false)) {
    return;
  }
  Roster roster = followers();
  roster_due_ = loop_.now() + roster_seconds_per_node * static_cast<double>(roster.size());
  if (own_node_) {
    roster.push_back(*own_node_);
  }
  const std::string bytes = encode(Downward(roster));
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent) {
      follower.link->send(bytes);
    }
  }
}

void CoordinatorServer::send_heartbeats() {
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent) {
      follower.link->send("");
    }
  }
}

void CoordinatorServer::refer(const Referral& referral) {
  for (const auto& [id, follower] : followers_) {
    follower.link->send(encode(Downward(referral)));
  }
}

Roster CoordinatorServer::followers() const {
  Roster roster;
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent) {
      roster.push_back(follower.report.node);
    }
  }
  return roster;
}

void CoordinatorServer::send(const std::string& id, const Order& order) {
  // Those that train together must know where to find each other, however soon this node dies.
  if (std::holds_alternative<Start>(order)) {
    share_roster();
  }
  if (id == own_id_) {
    return obey_(order);
  }
  if (followers_.contains(id)) {
    followers_.at(id).link->send(encode(Downward(order)));
  }
}

void CoordinatorServer::broadcast(const Order& order) {
  obey_(order);
  const std::string bytes = encode(Downward(order));
  for (const auto& [id, follower] : followers_) {
    if (!follower.is_silent || std::holds_alternative<Ending>(order)) {
      follower.link->send(bytes);
    }
  }
}

// Once for all the reports that have come together.
void CoordinatorServer::decide_soon() {
  if (decision_) {
    return;
  }
  decision_ = loop_.every(0.002, [this] {
    decision_.reset();
    coordinator_.decide(loop_.now());
  });
}

}  // namespace braid
