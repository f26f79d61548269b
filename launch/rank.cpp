#include "launch/rank.h"

#include <c10/util/Exception.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "launch/channel.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/in_process.h"
#include "parallel/comm/transports.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

using Body = std::function<void(Communicator&)>;

std::optional<int> integer_variable(const char* name) {
  const auto text = environment_variable(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer(*text);
  if (!value || *value < 0 || *value > INT32_MAX) {
    throw bad_input("the environment variable {} is \"{}\", but it must be a whole number", name, *text);
  }
  return static_cast<int>(*value);
}

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

// The error as the user should read it: with its rank, unless all ranks have it.
Error placed(const std::exception& error, int rank) {
  const bool agreed = dynamic_cast<const AgreedError*>(&error) != nullptr;
  return {status_of(error), (agreed ? "" : fmt::format("on rank {}: ", rank)) + message_of(error)};
}

void leave(std::unique_ptr<Communicator> world, ProcessWire& wire) {
  barrier(*world);
  world.reset();
  wire.close();
}

int run_under_braid(const Launch& launch, const Body& body) {
  const Channel channel(integer_variable(channel_variable).value_or(-1));
  const auto exchange = [&](const std::string& mine) {
    channel.send({Channel::Kind::address, mine});
    std::vector<std::string> addresses(launch.world);
    for (std::string& address : addresses) {
      const auto note = channel.receive();
      if (!note) throw failure("the launcher has gone; {} is set only by `braid launch`", channel_variable);
      address = note->text;
    }
    return addresses;
  };
  // Kept until the process ends, if it fails: peers may still be reading its buffers.
  std::unique_ptr<Communicator> world;
  try {
    const auto wire = connect_locally(launch.rank, exchange);
    world = communicator_over(wire);
    body(*world);
    leave(std::move(world), *wire);
    return 0;
  } catch (const std::exception& error) {
    const bool blames_peer = dynamic_cast<const PeerFailure*>(&error) != nullptr;
    const Error last_words = placed(error, launch.rank);
    if (!channel.send({blames_peer ? Channel::Kind::consequence : Channel::Kind::cause, last_words.what()})) {
      report(last_words);
    }
    std::fflush(nullptr);
    std::_Exit(static_cast<int>(status_of(error)));
  }
}

int run_under_mpi(const Launch& launch, const Body& body) {
  const auto wire = connect_mpi();
  if (launch.world_is_exact ? wire->size() != launch.world : wire->size() < launch.world) {
    wire->close();
    throw bad_input(
        "{} started {}, but Braid's MPI library sees {}, so each process would train its own copy. That "
        "mpirun belongs to another MPI: use `scripts/env mpirun`, or `braid launch -n {}`",
        launch.name, counted(launch.world, "rank"), wire->size(), launch.world);
  }
  std::unique_ptr<Communicator> world = communicator_over(wire);
  int status = 0;
  try {
    body(*world);
  } catch (const AgreedError& error) {
    status = wire->rank() == 0 ? report(error) : static_cast<int>(error.status());
  } catch (const std::exception& error) {
    world.reset();
    // mpirun itself names a rank that has died, and is about to stop the others.
    if (dynamic_cast<const PeerFailure*>(&error) != nullptr) {
      std::this_thread::sleep_for(std::chrono::seconds(2));
    }
    wire->abort(status_of(error), [&] { report(placed(error, wire->rank())); });
  }
  leave(std::move(world), *wire);
  return status;
}

}  // namespace

Launch detect_launch() {
  struct Family {
    Launch::Kind kind;
    const char* name;
    const char* rank;
    const char* world;
  };
  // Launchers nest, as mpirun does inside a Slurm job, so the innermost comes first.
  static constexpr std::array families = {
      Family{Launch::Kind::braid, "braid launch", rank_variable, world_variable},
      Family{Launch::Kind::unsupported, "torchrun", "RANK", "WORLD_SIZE"},
      Family{Launch::Kind::mpi, "Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      Family{Launch::Kind::mpi, "The mpirun of MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE"},
      Family{Launch::Kind::mpi, "MVAPICH's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
      Family{Launch::Kind::unsupported, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
  };
  for (const Family& family : families) {
    if (!environment_variable(family.rank) || !environment_variable(family.world)) continue;
    Launch launch{family.kind, family.name, integer_variable(family.rank).value_or(0),
                  integer_variable(family.world).value_or(1)};
    // A container may say WORLD_SIZE=1 for PyTorch's sake, and mpirun still start several ranks in it.
    if (launch.kind != Launch::Kind::unsupported || launch.world > 1) return launch;
  }
  if (const auto rank = integer_variable("PMIX_RANK")) {
    return {Launch::Kind::mpi, "A PMIx launcher", *rank, *rank + 1, false};
  }
  return {};
}

int run_as_rank(const Body& body) {
  try {
    const Launch launch = detect_launch();
    if (launch.kind == Launch::Kind::braid) return run_under_braid(launch, body);
    if (launch.kind == Launch::Kind::mpi) return run_under_mpi(launch, body);
    if (launch.kind == Launch::Kind::unsupported) {
      throw bad_input(
          "{} started {}, but Braid cannot connect ranks under it yet, and each would train its own copy; "
          "use mpirun or `braid launch -n {}`",
          launch.name, counted(launch.world, "rank"), launch.world);
    }
    body(*solitary_group());
    return 0;
  } catch (const std::exception& error) {
    return report(error);
  }
}

int report(const std::exception& error) {
  std::fflush(stdout);
  // A rank that was killed may have left its progress line unfinished.
  const std::string clear_line = ::isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "";
  std::fputs((clear_line + "braid: " + message_of(error) + "\n").c_str(), stderr);
  return static_cast<int>(status_of(error));
}

}  // namespace braid
