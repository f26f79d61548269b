#include "launch/rendezvous/peer_discovery.h"

#include <algorithm>

#include "launch/net/codec.h"

namespace braid::launch {
namespace {

// Hundreds of nodes may be searching at once, and the first few candidates are nearly always enough.
constexpr int max_concurrent_dials = 3;
// An attempt that takes longer is probably to a frozen node, and no longer counts towards that limit.
constexpr double slow_dial_seconds = 0.5;
constexpr double reply_seconds = 6;

}  // namespace

PeerDiscovery::PeerDiscovery(EventLoop& loop, std::string source_address, Callbacks callbacks)
    : loop_(loop), source_address_(std::move(source_address)), callbacks_(std::move(callbacks)) {}

void PeerDiscovery::dial_candidates(const std::vector<Endpoint>& candidates) {
  const double now = loop_.now();
  for (auto& [endpoint, peer] : peers_) {
    if (peer.connection && peer.connection->seconds_since_receive() > reply_seconds) {
      disconnect(endpoint, Disconnect{Disconnect::Kind::unreachable, "it did not answer"});
    }
    if (peer.is_urgent && !peer.connection) {
      dial(endpoint, peer);
    }
    if (!peer.connection && std::ranges::count(candidates, endpoint) == 0) {
      peer.dial_failure.reset();
    }
  }
  auto pending = std::ranges::count_if(peers_, [](const auto& entry) {
    return entry.second.connection && entry.second.connection->seconds_since_receive() < slow_dial_seconds;
  });
  for (const Endpoint& endpoint : candidates) {
    if (pending >= max_concurrent_dials) {
      break;
    }
    Peer& peer = peers_[endpoint];
    if (peer.connection || now < peer.due) {
      continue;
    }
    dial(endpoint, peer);
    ++pending;
  }
}

void PeerDiscovery::dial_soon(const Endpoint& endpoint) { peers_[endpoint].is_urgent = true; }

void PeerDiscovery::dial(const Endpoint& endpoint, Peer& peer) {
  peer.is_urgent = false;
  peer.connection = Connection::dial(loop_, endpoint, source_address_, callbacks_.credentials());
  peer.connection->send(encode(ToCoordinator(callbacks_.priority())));
  peer.connection->on_disconnect([this, endpoint](const Disconnect& why) { disconnect(endpoint, why); });
  peer.connection->on_message([this, endpoint](const std::string& bytes) {
    std::unique_ptr<Connection> connection = std::move(peers_[endpoint].connection);
    disconnect(endpoint, std::nullopt);
    dispatch<FromCoordinator>(
        bytes, [&](const ElectionPriority& theirs) { callbacks_.on_coordinator_found(theirs, connection); },
        [&](const Redirect& redirect) {
          if (redirect.coordinator) {
            dial_soon(*redirect.coordinator);
          }
        },
        [](const auto& /*out of turn*/) {});
  });
}

void PeerDiscovery::disconnect(const Endpoint& endpoint, const std::optional<Disconnect>& why) {
  Peer& peer = peers_[endpoint];
  peer.connection.reset();
  // The backoff grows until every other candidate gets its turn, even if none of them answers.
  const double longest =
      std::max(1.0, static_cast<double>(peers_.size()) * slow_dial_seconds / max_concurrent_dials);
  peer.pause = std::clamp(2 * peer.pause, 0.05, longest);
  peer.due = loop_.now() + peer.pause;
  if (!why) {
    peer.dial_failure.reset();
  } else if (!peer.dial_failure || peer.dial_failure->why.kind != why->kind) {
    peer.dial_failure = {*why, loop_.now()};
  } else {
    peer.dial_failure->why = *why;
  }
}

std::map<Endpoint, PeerDiscovery::DialFailure> PeerDiscovery::dial_failures() const {
  std::map<Endpoint, DialFailure> all;
  for (const auto& [endpoint, peer] : peers_) {
    if (peer.dial_failure) {
      all.emplace(endpoint, *peer.dial_failure);
    }
  }
  return all;
}

}  // namespace braid::launch
