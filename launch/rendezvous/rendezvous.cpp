#include "launch/rendezvous/rendezvous.h"

#include <algorithm>

#include "launch/net/codec.h"
#include "launch/net/token.h"

namespace braid {
namespace {

// How long a job that could start waits for the rest of its hostfile.
constexpr double gathering_seconds = 5;
constexpr double parting_seconds = 2;
constexpr size_t most_remarks = 200;

std::set<std::string> names_but(const Roster& nodes, const std::string& name) {
  std::set<std::string> names;
  for (const Node& node : nodes) {
    names.insert(node.name);
  }
  names.erase(name);
  return names;
}

}  // namespace

Rendezvous::Rendezvous(Loop& loop, Setup setup, std::function<void(const Order&)> obey)
    : loop_(loop),
      setup_(std::move(setup)),
      obey_(std::move(obey)),
      discovery_(loop, setup_.address,
                 {[this] { return credentials(); }, [this] { return priority(); },
                  [this](const ElectionPriority& theirs, std::unique_ptr<Connection>& link) {
                    meet(theirs, link);
                  }}) {
  if (!setup_.address.empty()) {
    listen();
  }
  directory_ = setup_.url.empty() ? embedded_directory() : etcd_directory(setup_.url, node());
  report_ = {node(), setup_.history};
  take_office(names_but(setup_.hosts, node().name), gathering_seconds, "the job's nodes were started again");
  ticks_ = loop.every(0.1, [this] { tick(); });
  heartbeats_ = loop.every(0.25, [this] { server_ ? server_->send_heartbeats() : uplink_->send(""); });
}

void Rendezvous::listen() {
  const Listener::Callbacks callbacks{[this] { return credentials(); },
                                      [this](std::unique_ptr<Connection> link) { answer(std::move(link)); },
                                      [this](const std::string& address, const Break& why) {
                                        remark_once(fmt::format("{} turned away a connection from {}, as {}",
                                                                node().name, address, why.reason));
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

void Rendezvous::report(const Report& report) {
  if (end_time_ || report == report_) {
    return;
  }
  report_ = report;
  if (server_) {
    server_->hear(report);
  } else {
    uplink_->send(encode(Upward(report)));
  }
}

bool Rendezvous::may_close() {
  return end_time_ &&
         (!server_ || server_->followers().empty() || loop_.now() > *end_time_ + parting_seconds);
}

void Rendezvous::take_office(std::set<std::string> awaited, double patience_seconds,
                             const std::string& reason) {
  server_ = std::make_unique<CoordinatorServer>(
      loop_, Coordinator::Beginning{node().id, report_.history, std::move(awaited), patience_seconds, reason},
      [this](const Order& order) { pass_on(order); });
  look_around(*server_);
  server_->hear(report_);
}

void Rendezvous::tick() {
  std::erase_if(callers_, [](const auto& link) { return link->silence() > gathering_seconds; });
  if (server_) {
    for (const Node& follower : server_->followers()) {
      acquaintances_[follower.name] = follower;
    }
  }
  const double limit = report_.history.rules.heartbeat_seconds;
  if (uplink_ && uplink_->silence() > limit) {
    lose_coordinator(fmt::format("nothing has come from it for {} s", limit));
  }
  if (!server_ || end_time_) {
    return;
  }
  look_around(*server_);
  server_->tick();
}

void Rendezvous::look_around(CoordinatorServer& server) {
  if (!listener_) {
    return;
  }
  const Directory::Advice advice = directory_->advise(known_places());
  is_appointed_ = advice.is_appointed;
  discovery_.visit(advice.leads);
  std::string obstacle = heed_setbacks(server);
  if (obstacle.empty()) {
    obstacle = advice.obstacle;
  }
  if (obstacle.empty() && !setup_.may_found && report_.history.last.number == 0) {
    obstacle = "no job has admitted this node yet";
  }
  server.coordinator().set_obstacle(obstacle);
  // After a freeze, the others have probably gone on, and there must be time to find them.
  server.coordinator().set_holding_back(loop_.has_stalled_within(1.5));
  server.coordinator().set_standing_down(loop_.now() < stand_down_until_);
}

// A node that is alone, new, and refused by those it calls is the one at fault. It must not train a copy of
// its own.
std::string Rendezvous::heed_setbacks(CoordinatorServer& server) {
  std::string obstacle;
  for (const auto& [place, setback] : discovery_.setbacks()) {
    const auto& [why, since] = setback;
    const double age = loop_.now() - since;
    const std::string text =
        fmt::format("{} cannot {} {}: {}", node().name,
                    why.kind == Break::Kind::unreachable ? "reach" : "join", place.text(), why.reason);
    const bool is_refusal = why.kind == Break::Kind::token || why.kind == Break::Kind::version;
    if (!has_taken_part_ && age > 2) {
      remark_once(text);
    }
    if (is_refusal && !has_taken_part_ && server.coordinator().size() <= 1) {
      obstacle = text;
      const bool would_go_alone = report_.history.rules.min_nodes == 1 && age > gathering_seconds;
      if ((why.peer_is_established && age > 1) || would_go_alone) {
        pass_on(Ending{Ending::Kind::refused, 2, text});
      }
    }
    // One that was here a moment ago, and has now shut its door, is dead.
    for (const auto& [name, known] : acquaintances_) {
      if (known.endpoint == place && why.kind == Break::Kind::unreachable) {
        server.coordinator().stop_awaiting(name);
      }
    }
  }
  return obstacle;
}

void Rendezvous::meet(const ElectionPriority& theirs, std::unique_ptr<Connection>& link) {
  // --master-addr may name this very node.
  if (!server_ || end_time_ || theirs.node.id == node().id) {
    return;
  }
  if (theirs.is_of_another_job(priority())) {
    return remark_once(
        fmt::format("{} is running another job with this job's token, and is left alone", theirs.node.name));
  }
  if (!theirs.outranks(priority())) {
    return;
  }
  if (!server_->coordinator().is_training()) {
    return follow(theirs.node, std::move(link));
  }
  stand_down_until_ = loop_.now() + 2;
  discovery_.hint(theirs.node.endpoint);
}

void Rendezvous::follow(const Node& coordinator, std::unique_ptr<Connection> link) {
  server_->refer({coordinator.endpoint});
  server_.reset();
  discovery_.forget();
  directory_->stand_by();
  is_appointed_ = false;
  stand_down_until_ = 0;
  coordinator_ = acquaintances_[coordinator.name] = coordinator;
  roster_ = {coordinator};
  uplink_ = std::move(link);
  uplink_->on_break([this](const Break& why) {
    directory_->note_gone(coordinator_.endpoint);
    lose_coordinator(why.reason);
  });
  uplink_->on_message([this](const std::string& bytes) {
    dispatch<Downward>(
        bytes,
        [&](const Order& order) {
          const auto* notice = std::get_if<Notice>(&order);
          pass_on(notice != nullptr ? Notice{notice->text, /*is_relayed=*/true} : order);
        },
        [&](const Roster& roster) {
          roster_ = roster;
          for (const Node& each : roster) {
            acquaintances_[each.name] = each;
          }
        },
        [&](const Referral& referral) {
          if (referral.coordinator) {
            discovery_.hint(*referral.coordinator);
          }
          if (!referral.coordinator) {
            directory_->note_gone(coordinator_.endpoint);
          }
          // With a successor, the old coordinator is still there to wait for.
          if (referral.coordinator) {
            coordinator_.name.clear();
          }
          lose_coordinator("");
        },
        [](const ElectionPriority& /*out of turn*/) {});
  });
  uplink_->send(encode(Upward(report_)));
}

// `how` is empty if it has said goodbye.
void Rendezvous::lose_coordinator(const std::string& how) {
  if (end_time_) {
    return;
  }
  uplink_.reset();
  std::set<std::string> awaited = names_but(roster_, node().name);
  if (report_.history.last.number == 0) {
    awaited.merge(names_but(setup_.hosts, node().name));
  }
  awaited.erase(coordinator_.name);
  const std::string loss = fmt::format("lost node {}, as {}", coordinator_.name, how);
  const std::string farewell =
      coordinator_.name.empty() ? "other nodes of this job are in reach again" : coordinator_.name + " left";
  if (!how.empty() && report_.history.traits.can_resume) {
    pass_on(Notice{loss});
  }
  take_office(std::move(awaited), report_.history.rules.heartbeat_seconds, how.empty() ? farewell : loss);
}

void Rendezvous::answer(std::unique_ptr<Connection> link) {
  const auto place = callers_.insert(callers_.end(), std::move(link));
  (*place)->on_break([this, place](const Break& /*why*/) { callers_.erase(place); });
  (*place)->on_message([this, place](const std::string& bytes) {
    if (!server_) {
      return (*place)->send(encode(Downward(Referral{coordinator_.endpoint})));
    }
    if (end_time_ && !server_->coordinator().has_ended()) {
      return (*place)->send(encode(Downward(Referral())));
    }
    dispatch<Upward>(
        bytes,
        [&](const ElectionPriority& theirs) {
          if (theirs.outranks(priority()) && !theirs.is_of_another_job(priority())) {
            discovery_.hint(theirs.node.endpoint);
          }
          (*place)->send(encode(Downward(priority())));
        },
        [&](const Report& report) {
          server_->enrol(std::move(*place), report);
          callers_.erase(place);
        });
  });
}

// Later, so that the agent never acts in the middle of a decision.
void Rendezvous::pass_on(const Order& order) {
  if (end_time_) {
    return;
  }
  has_taken_part_ |= std::holds_alternative<Start>(order);
  if (std::holds_alternative<Ending>(order)) {
    end_time_ = loop_.now();
  }
  loop_.post([this, order, alive = std::weak_ptr(lifetime_)] {
    if (alive.expired()) {
      return;
    }
    if (std::holds_alternative<Ending>(order) && server_ && !server_->coordinator().has_ended()) {
      server_->refer({});
    }
    obey_(order);
  });
}

void Rendezvous::remark_once(const std::string& text) {
  if (remarks_.size() < most_remarks && remarks_.insert(text).second) {
    pass_on(Notice{text});
  }
}

Credentials Rendezvous::credentials() const { return {setup_.token, report_.history.last.number > 0}; }

ElectionPriority Rendezvous::priority() const {
  const History& history = server_ ? server_->coordinator().history() : report_.history;
  return {is_appointed_,
          server_ && server_->coordinator().is_training(),
          history.last.saved_step,
          history.last.number,
          node(),
          history.last.number > 0 ? sign("", encode(history.traits)) : ""};
}

std::vector<Endpoint> Rendezvous::known_places() const {
  std::map<std::string, Node> nodes = acquaintances_;
  for (const Node& host : setup_.hosts) {
    nodes.emplace(host.name, host);
  }
  nodes.erase(node().name);
  for (const Node& follower : server_ ? server_->followers() : Roster()) {
    nodes.erase(follower.name);
  }
  // Those that were there a moment ago come first, as a hostfile may have many that are long gone.
  const std::set<std::string> recent = names_but(roster_, node().name);
  std::vector<std::tuple<bool, int, Endpoint>> ranked;
  ranked.reserve(setup_.seeds.size() + nodes.size());
  for (const Endpoint& seed : setup_.seeds) {
    ranked.emplace_back(false, -1, seed);
  }
  for (const auto& [name, each] : nodes) {
    ranked.emplace_back(!recent.contains(name), each.seat, each.endpoint);
  }
  std::ranges::sort(ranked);
  std::vector<Endpoint> places(ranked.size());
  std::ranges::transform(ranked, places.begin(), [](const auto& each) { return std::get<Endpoint>(each); });
  return places;
}

}  // namespace braid
