#include "launch/rendezvous/peer_discovery.h"

#include <algorithm>

#include "launch/net/codec.h"

namespace braid {
namespace {

// Hundreds of nodes may be looking at once, and the first few leads are nearly always enough.
constexpr int calls_at_once = 3;
// A call that takes longer is probably to a frozen node, and makes room for another.
constexpr double prompt_seconds = 0.5;
constexpr double answer_seconds = 6;

}  // namespace

PeerDiscovery::PeerDiscovery(Loop& loop, std::string source_address, Callbacks callbacks)
    : loop_(loop), source_address_(std::move(source_address)), callbacks_(std::move(callbacks)) {}

void PeerDiscovery::visit(const std::vector<Endpoint>& leads) {
  const double now = loop_.now();
  for (auto& [place, call] : calls_) {
    if (call.link && call.link->silence() > answer_seconds) {
      hang_up(place, Break{Break::Kind::unreachable, "it did not answer"});
    }
    if (call.is_hinted && !call.link) {
      dial(place, call);
    }
    if (!call.link && std::ranges::count(leads, place) == 0) {
      call.setback.reset();
    }
  }
  auto pending = std::ranges::count_if(calls_, [](const auto& entry) {
    return entry.second.link && entry.second.link->silence() < prompt_seconds;
  });
  for (const Endpoint& place : leads) {
    if (pending >= calls_at_once) {
      break;
    }
    Call& call = calls_[place];
    if (call.link || now < call.due) {
      continue;
    }
    dial(place, call);
    ++pending;
  }
}

void PeerDiscovery::hint(const Endpoint& place) { calls_[place].is_hinted = true; }

void PeerDiscovery::dial(const Endpoint& place, Call& call) {
  call.is_hinted = false;
  call.link = Connection::dial(loop_, place, source_address_, callbacks_.credentials());
  call.link->send(encode(Upward(callbacks_.priority())));
  call.link->on_break([this, place](const Break& why) { hang_up(place, why); });
  call.link->on_message([this, place](const std::string& bytes) {
    std::unique_ptr<Connection> link = std::move(calls_[place].link);
    hang_up(place, std::nullopt);
    dispatch<Downward>(
        bytes, [&](const ElectionPriority& theirs) { callbacks_.meet(theirs, link); },
        [&](const Referral& referral) {
          if (referral.coordinator) {
            hint(*referral.coordinator);
          }
        },
        [](const auto& /*out of turn*/) {});
  });
}

void PeerDiscovery::hang_up(const Endpoint& place, const std::optional<Break>& why) {
  Call& call = calls_[place];
  call.link.reset();
  // Long enough for every other lead to have its turn, though none of them answers.
  const double longest = std::max(1.0, static_cast<double>(calls_.size()) * prompt_seconds / calls_at_once);
  call.pause = std::clamp(2 * call.pause, 0.05, longest);
  call.due = loop_.now() + call.pause;
  if (!why) {
    call.setback.reset();
  } else if (!call.setback || call.setback->why.kind != why->kind) {
    call.setback = {*why, loop_.now()};
  } else {
    call.setback->why = *why;
  }
}

std::map<Endpoint, PeerDiscovery::Setback> PeerDiscovery::setbacks() const {
  std::map<Endpoint, Setback> all;
  for (const auto& [place, call] : calls_) {
    if (call.setback) {
      all.emplace(place, *call.setback);
    }
  }
  return all;
}

}  // namespace braid
