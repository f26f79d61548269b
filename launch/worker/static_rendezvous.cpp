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

namespace braid::launch {
namespace {

constexpr int wait_seconds = 300;
// After a restart, the published contact may be stale for a moment, so rejections are retried this long.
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

StaticRendezvous::Setup with_fixed_contact(const HostContact& contact, Interface interface,
                                           bool is_on_one_machine, bool is_host) {
  return {.interface = std::move(interface),
          .is_on_one_machine = is_on_one_machine,
          .is_host = is_host,
          .contact = contact,
          .look_up = [contact] { return contact; }};
}

}  // namespace

StaticRendezvous::StaticRendezvous(Launch launch, Setup setup)
    : launch_(std::move(launch)), setup_(std::move(setup)) {
  if (setup_.is_host) {
    host_rank_ = launch_.rank;
    HostContact contact = setup_.contact;
    const auto on_reject = [](const std::string& address, const Disconnect& why) {
      tell_user(fmt::format("turned away a connection from {}, as {}", address, why.reason));
    };
    contact.endpoint.port =
        listener_
            .emplace(loop_, Endpoint{setup_.interface.address, contact.endpoint.port},
                     Listener::Callbacks{.credentials = [contact] { return Credentials{contact.token}; },
                                         .on_accept =
                                             [this](std::unique_ptr<Connection> connection) {
                                               accept(std::move(connection));
                                             },
                                         .on_reject = on_reject})
            .port();
    setup_.publish(contact);
  }
  thread_.emplace(loop_);
}

parallel::Bootstrap StaticRendezvous::bootstrap() {
  const Interface outward = setup_.is_on_one_machine ? Interface() : setup_.interface;
  if (!nccl_setting("NCCL_SOCKET_IFNAME")) {
    ::setenv("NCCL_SOCKET_IFNAME", outward.name.empty() ? "lo" : ("=" + outward.name).c_str(), /*replace=*/1);
  }
  return {outward.address, outward.name, [this](const std::string& address) { return exchange(address); }};
}

parallel::RankAddresses StaticRendezvous::exchange(const std::string& address) {
  std::future<Addresses> all_addresses = all_addresses_.get_future();
  if (setup_.is_host) {
    const WaitNotice notice([this] {
      return fmt::format("{} of {}, for up to {} s. {}", missing_ranks(), launch_.world, wait_seconds,
                         launch_.evidence);
    });
    loop_.post([this, address] { register_rank(launch_.rank, address); });
    if (all_addresses.wait_for(std::chrono::seconds(wait_seconds)) == std::future_status::ready) {
      return {launch_.rank, all_addresses.get()};
    }
    throw failure("{} started {}, but {} did not come within {} s", launch_.name,
                  counted(launch_.world, "rank"), missing_ranks(), wait_seconds);
  }
  const WaitNotice notice([this] {
    const Endpoint& contact = setup_.contact.endpoint;
    return fmt::format("the other ranks{}, as rank {} of {}, for up to {} s. {}",
                       contact.port != 0 ? " at " + contact.text() : "", launch_.rank, launch_.world,
                       wait_seconds, launch_.evidence);
  });
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    const HostContact contact = setup_.look_up();
    const std::optional<Disconnect> dial_failure = register_with_host(contact, address);
    if (!dial_failure) {
      return {launch_.rank, all_addresses.get()};
    }
    const bool is_refusal = dial_failure->kind != Disconnect::Kind::unreachable;
    if (waited.seconds() < (is_refusal ? refusal_seconds : wait_seconds)) {
      continue;
    }
    throw Error(is_refusal ? ExitStatus::bad_input : ExitStatus::failed,
                fmt::format("rank {} cannot meet the others at {}: {}", launch_.rank, contact.endpoint.text(),
                            dial_failure->reason));
  }
}

void StaticRendezvous::accept(std::unique_ptr<Connection> connection) {
  Connection& peer = *connections_.emplace_back(std::move(connection));
  peer.on_message([this, &peer](const std::string& bytes) {
    const auto [rank, address] = decode<RankRegistration>(bytes).value_or(RankRegistration());
    if (rank < 0 || rank >= launch_.world) {
      return;
    }
    if (rank == launch_.rank || addresses_.contains(rank)) {
      return tell_user(fmt::format("two processes say that they are rank {}. {}", rank, launch_.evidence));
    }
    peer.on_disconnect([this, gone = rank](const Disconnect& /*why*/) { exit_after_loss_of(gone); });
    register_rank(rank, address);
  });
}

void StaticRendezvous::register_rank(int rank, const std::string& address) {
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
  for (const auto& connection : connections_) {
    connection->send(table);
  }
  listener_.reset();
  all_addresses_.set_value(all);
}

// Waits until the rank table arrives or the connection fails.
std::optional<Disconnect> StaticRendezvous::register_with_host(const HostContact& contact,
                                                               const std::string& address) {
  const auto result = std::make_shared<std::promise<std::optional<Disconnect>>>();
  loop_.post([this, contact, address, result] {
    connections_.clear();
    Connection& connection =
        *connections_.emplace_back(Connection::dial(loop_, contact.endpoint, "", {contact.token}));
    connection.send(encode(RankRegistration{.rank = launch_.rank, .address = address}));
    connection.on_disconnect([result](const Disconnect& why) { result->set_value(why); });
    connection.on_message([this, &connection, result](const std::string& bytes) {
      connection.on_message({});
      connection.on_disconnect([this](const Disconnect& /*why*/) { exit_after_loss_of(host_rank_); });
      const RankTable table = decode<RankTable>(bytes).value_or(RankTable());
      host_rank_ = table.host_rank;
      all_addresses_.set_value(table.addresses);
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

// All ranks exit when the host does, and only one of them prints the message.
void StaticRendezvous::exit_after_loss_of(int rank) const {
  if (is_finished_) {
    return;
  }
  std::fflush(stdout);
  if (setup_.is_host || launch_.rank == (host_rank_ + 1) % launch_.world) {
    tell_user(fmt::format("rank {} has gone, so the others stop", rank));
  }
  std::_Exit(static_cast<int>(ExitStatus::failed));
}

StaticRendezvous::Setup setup_under_srun(const Launch& launch) {
  const std::vector<std::string> nodes = expand_node_list(required("SLURM_STEP_NODELIST", launch));
  const auto token = environment_variable(token_variable);
  const bool is_alone = nodes.size() == 1;
  const HostContact contact{{is_alone ? "127.0.0.1" : nodes.front(), slurm_port()},
                            token ? *token : slurm_token()};
  const bool is_on_first_node = is_alone || own_slurm_node(nodes) == 0;
  // Rank 0 may be on any node, so the first task of the first node is the host.
  const bool is_host =
      is_alone ? launch.rank == 0 : is_on_first_node && required("SLURM_LOCALID", launch) == "0";
  return with_fixed_contact(contact,
                            is_on_first_node ? interface_of(contact.endpoint.host, nodes.back())
                                             : outgoing_interface(contact.endpoint.host),
                            is_alone, is_host);
}

// If torchrun runs a store, that occupies MASTER_PORT. Rank 0 then takes a free port, and publishes it in the
// store.
StaticRendezvous::Setup setup_under_torchrun(const Launch& launch) {
  const std::string master = required("MASTER_ADDR", launch);
  const int64_t port = parse_integer(required("MASTER_PORT", launch)).value_or(0);
  if (port < 1 || port > 65535) {
    throw bad_input("MASTER_PORT must be a number from 1 to 65535");
  }
  const bool is_alone = environment_variable("LOCAL_WORLD_SIZE") == std::to_string(launch.world);
  const std::string address = is_alone ? "127.0.0.1" : externally_visible_address(master);
  const auto token = environment_variable(token_variable);
  if (environment_variable("TORCHELASTIC_USE_AGENT_STORE") != "True") {
    const HostContact contact{{address, static_cast<int>(port)}, token ? *token : user_secret().text};
    return with_fixed_contact(
        contact,
        launch.rank == 0 ? interface_of(contact.endpoint.host) : outgoing_interface(contact.endpoint.host),
        is_alone, launch.rank == 0);
  }
  const Interface interface = outgoing_interface(address);
  const WaitNotice notice([&] { return fmt::format("torchrun's store at {}:{}", master, port); });
  const auto store = std::make_shared<c10d::TCPStore>(
      master, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port), .waitWorkers = false});
  const std::string key = "braid/door";  // The same in every version, so that a mismatch is reported.
  return {.interface = interface,
          .is_on_one_machine = is_alone,
          .is_host = launch.rank == 0,
          .contact = {{interface.address, 0}, token.value_or(new_secret())},
          .publish =
              [=](const HostContact& contact) {
                // Anyone can read the store, so the user's own token stays out of it.
                const std::string bytes =
                    encode(HostContact{.endpoint = contact.endpoint, .token = token ? "" : contact.token});
                store->set(key, std::vector<uint8_t>(bytes.begin(), bytes.end()));
              },
          .look_up =
              [=] {
                const std::vector<uint8_t> bytes = store->get(key);
                const auto published = decode<HostContact>(std::string(bytes.begin(), bytes.end()));
                if (!published) {
                  throw bad_input(
                      "rank 0 runs another version of Braid than this rank's {}; install the same one on "
                      "every node",
                      protocol_version());
                }
                return HostContact{.endpoint = published->endpoint,
                                   .token = token.value_or(published->token)};
              }};
}

}  // namespace braid::launch
