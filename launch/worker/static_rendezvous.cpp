#include "launch/worker/static_rendezvous.h"

#include <cstdio>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "launch/hosts/slurm.h"
#include "launch/net/codec.h"
#include "launch/net/token.h"
#include "support/machine.h"
#include "support/nccl_settings.h"
#include "support/rank_names.h"
#include "support/stopwatch.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/version.h"

namespace braid {
namespace {

constexpr int patience_seconds = 300;
// A door that was published before a restart may lead elsewhere for a moment.
constexpr double refusal_seconds = 10;

using Addresses = std::vector<std::string>;

std::string required(const char* variable, const Launch& launch) {
  if (const auto value = environment_variable(variable)) {
    return *value;
  }
  throw bad_input(
      "{} started {}, it seems, but {} is not set, so they cannot meet, and each would train its own copy",
      launch.name, counted(launch.world, "rank"), variable);
}

StaticRendezvous::Arrangement at_fixed_door(const Invitation& door, Interface interface,
                                            bool is_on_one_machine, bool is_host) {
  return {.interface = std::move(interface),
          .is_on_one_machine = is_on_one_machine,
          .is_host = is_host,
          .door = door,
          .look_up = [door] { return door; }};
}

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

StaticRendezvous::Arrangement arrangement_under_srun(const Launch& launch) {
  const std::vector<std::string> nodes = expand_node_list(required("SLURM_STEP_NODELIST", launch));
  const auto token = environment_variable(token_variable);
  const bool is_alone = nodes.size() == 1;
  const Invitation door{{is_alone ? "127.0.0.1" : nodes.front(), slurm_port()},
                        token ? *token : slurm_token()};
  const bool is_there = is_alone || own_slurm_node(nodes) == 0;
  // Rank 0 may be on any node, so the first task of the first node is the host.
  const bool is_host = is_alone ? launch.rank == 0 : is_there && required("SLURM_LOCALID", launch) == "0";
  return at_fixed_door(
      door, is_there ? interface_of(door.endpoint.host, nodes.back()) : interface_towards(door.endpoint.host),
      is_alone, is_host);
}

// torchrun's own store has the port, if it has one. Rank 0 then takes a free port, and tells of it there.
StaticRendezvous::Arrangement arrangement_under_torchrun(const Launch& launch) {
  const std::string master = required("MASTER_ADDR", launch);
  const int64_t port = parse_integer(required("MASTER_PORT", launch)).value_or(0);
  if (port < 1 || port > 65535) {
    throw bad_input("MASTER_PORT must be a number from 1 to 65535");
  }
  const bool is_alone = environment_variable("LOCAL_WORLD_SIZE") == std::to_string(launch.world);
  const std::string place = is_alone ? "127.0.0.1" : as_others_know(master);
  const auto token = environment_variable(token_variable);
  if (environment_variable("TORCHELASTIC_USE_AGENT_STORE") != "True") {
    const Invitation door{{place, static_cast<int>(port)}, token ? *token : user_secret().text};
    return at_fixed_door(
        door, launch.rank == 0 ? interface_of(door.endpoint.host) : interface_towards(door.endpoint.host),
        is_alone, launch.rank == 0);
  }
  const Interface interface = interface_towards(place);
  const WaitNotice notice([&] { return fmt::format("torchrun's store at {}:{}", master, port); });
  const auto store = std::make_shared<c10d::TCPStore>(
      master, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port), .waitWorkers = false});
  const std::string key = "braid/door";
  return {.interface = interface,
          .is_on_one_machine = is_alone,
          .is_host = launch.rank == 0,
          .door = {{interface.address, 0}, token.value_or(new_secret())},
          .publish =
              [=](const Invitation& door) {
                // Anyone can read the store, so the user's own token stays out of it.
                const std::string bytes =
                    encode(Invitation{.endpoint = door.endpoint, .token = token ? "" : door.token});
                store->set(key, std::vector<uint8_t>(bytes.begin(), bytes.end()));
              },
          .look_up =
              [=] {
                const std::vector<uint8_t> bytes = store->get(key);
                const auto published = decode<Invitation>(std::string(bytes.begin(), bytes.end()));
                if (!published) {
                  throw bad_input(
                      "rank 0 runs another version of Braid than this rank's {}; install the same one on "
                      "every node",
                      protocol_version());
                }
                return Invitation{.endpoint = published->endpoint, .token = token.value_or(published->token)};
              }};
}

}  // namespace braid
