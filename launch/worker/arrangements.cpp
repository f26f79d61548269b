// Where ranks meet under srun and torchrun.
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "launch/hosts/slurm.h"
#include "launch/net/codec.h"
#include "launch/net/token.h"
#include "launch/worker/static_rendezvous.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/version.h"

namespace braid {
namespace {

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
