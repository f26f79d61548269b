#include "launch/worker/static_rendezvous.h"

#include <cstdio>

#include "launch/net/codec.h"
#include "launch/net/token.h"
#include "support/nccl_settings.h"
#include "support/rank_names.h"
#include "support/stopwatch.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid {
namespace {

constexpr int patience_seconds = 300;
// A door that was published before a restart may lead elsewhere for a moment.
constexpr double refusal_seconds = 10;

using Addresses = std::vector<std::string>;

}  // namespace

StaticRendezvous::StaticRendezvous(Launch launch, Arrangement arrangement)
    : launch_(std::move(launch)), arrangement_(std::move(arrangement)) {
  if (arrangement_.is_host) {
    host_rank_ = launch_.rank;
    Invitation door = arrangement_.door;
    const auto turn_away = [](const std::string& address, const Break& why) {
      tell_user(fmt::format("turned away a connection from {}, as {}", address, why.reason));
    };
    door.endpoint.port =
        listener_
            .emplace(loop_, Endpoint{arrangement_.interface.address, door.endpoint.port},
                     Listener::Callbacks{[door] { return Credentials{door.token}; },
                                         [this](std::unique_ptr<Connection> link) { admit(std::move(link)); },
                                         turn_away})
            .port();
    arrangement_.publish(door);
  }
  thread_.emplace(loop_);
}

Bootstrap StaticRendezvous::bootstrap() {
  const Interface outward = arrangement_.is_on_one_machine ? Interface() : arrangement_.interface;
  if (!nccl_setting("NCCL_SOCKET_IFNAME")) {
    ::setenv("NCCL_SOCKET_IFNAME", outward.name.empty() ? "lo" : ("=" + outward.name).c_str(), /*replace=*/1);
  }
  return {outward.address, outward.name, [this](const std::string& address) { return exchange(address); }};
}

RankAddresses StaticRendezvous::exchange(const std::string& address) {
  std::future<Addresses> roll = roll_.get_future();
  if (arrangement_.is_host) {
    const WaitNotice notice([this] {
      return fmt::format("{} of {}, for up to {} s. {}", missing_ranks(), launch_.world, patience_seconds,
                         launch_.evidence);
    });
    loop_.post([this, address] { enter(launch_.rank, address); });
    if (roll.wait_for(std::chrono::seconds(patience_seconds)) == std::future_status::ready) {
      return {launch_.rank, roll.get()};
    }
    throw failure("{} started {}, but {} did not come within {} s", launch_.name,
                  counted(launch_.world, "rank"), missing_ranks(), patience_seconds);
  }
  const WaitNotice notice([this] {
    const Endpoint& door = arrangement_.door.endpoint;
    return fmt::format("the other ranks{}, as rank {} of {}, for up to {} s. {}",
                       door.port != 0 ? " at " + door.text() : "", launch_.rank, launch_.world,
                       patience_seconds, launch_.evidence);
  });
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    const Invitation door = arrangement_.look_up();
    const std::optional<Break> setback = call(door, address);
    if (!setback) {
      return {launch_.rank, roll.get()};
    }
    const bool is_refusal = setback->kind != Break::Kind::unreachable;
    if (waited.seconds() < (is_refusal ? refusal_seconds : patience_seconds)) {
      continue;
    }
    throw Error(is_refusal ? ExitStatus::bad_input : ExitStatus::failed,
                fmt::format("rank {} cannot meet the others at {}: {}", launch_.rank, door.endpoint.text(),
                            setback->reason));
  }
}

void StaticRendezvous::admit(std::unique_ptr<Connection> link) {
  Connection& caller = *links_.emplace_back(std::move(link));
  caller.on_message([this, &caller](const std::string& bytes) {
    const auto [rank, address] = decode<RankRegistration>(bytes).value_or(RankRegistration());
    if (rank < 0 || rank >= launch_.world) {
      return;
    }
    if (rank == launch_.rank || addresses_.contains(rank)) {
      return tell_user(fmt::format("two processes say that they are rank {}. {}", rank, launch_.evidence));
    }
    caller.on_break([this, gone = rank](const Break& /*why*/) { abandon(gone); });
    enter(rank, address);
  });
}

void StaticRendezvous::enter(int rank, const std::string& address) {
  const std::scoped_lock lock(addresses_mutex_);
  addresses_[rank] = address;
  if (std::ssize(addresses_) < launch_.world) {
    return;
  }
  Addresses all;
  for (const auto& [each, its_address] : addresses_) {
    all.push_back(its_address);
  }
  const std::string table = encode(RankTable{.host_rank = launch_.rank, .addresses = all});
  for (const auto& link : links_) {
    link->send(table);
  }
  listener_.reset();
  roll_.set_value(all);
}

// Waits for the roll, or for the call to fail.
std::optional<Break> StaticRendezvous::call(const Invitation& door, const std::string& address) {
  const auto result = std::make_shared<std::promise<std::optional<Break>>>();
  loop_.post([this, door, address, result] {
    links_.clear();
    Connection& link = *links_.emplace_back(Connection::dial(loop_, door.endpoint, "", {door.token}));
    link.send(encode(RankRegistration{.rank = launch_.rank, .address = address}));
    link.on_break([result](const Break& why) { result->set_value(why); });
    link.on_message([this, &link, result](const std::string& bytes) {
      link.on_message({});
      link.on_break([this](const Break& /*why*/) { abandon(host_rank_); });
      const RankTable table = decode<RankTable>(bytes).value_or(RankTable());
      host_rank_ = table.host_rank;
      roll_.set_value(table.addresses);
      result->set_value(std::nullopt);
    });
  });
  return result->get_future().get();
}

std::string StaticRendezvous::missing_ranks() {
  const std::scoped_lock lock(addresses_mutex_);
  std::vector<int> missing;
  for (int rank = 0; rank < launch_.world; ++rank) {
    if (!addresses_.contains(rank)) {
      missing.push_back(rank);
    }
  }
  return name_ranks(missing);
}

// The others go when the host does, and one of them speaks for all.
void StaticRendezvous::abandon(int rank) const {
  if (is_adjourned_) {
    return;
  }
  std::fflush(stdout);
  if (arrangement_.is_host || launch_.rank == (host_rank_ + 1) % launch_.world) {
    tell_user(fmt::format("rank {} has gone, so the others stop", rank));
  }
  std::_Exit(static_cast<int>(ExitStatus::failed));
}

}  // namespace braid
