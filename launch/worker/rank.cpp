#include "launch/worker/rank.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "checkpoints/storage/store.h"
#include "launch/hosts/slurm.h"
#include "launch/worker/agent_client.h"
#include "launch/worker/static_rendezvous.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/error_text.h"
#include "parallel/comm/in_process.h"
#include "parallel/comm/transports.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/gpu_error.h"
#include "support/crash.h"
#include "support/health.h"
#include "support/machine.h"
#include "support/signals.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::launch {
namespace {

using Body = std::function<void(parallel::Communicator&)>;

std::optional<int> integer_variable(const char* name) {
  const auto text = environment_variable(name);
  if (!text) {
    return std::nullopt;
  }
  const auto value = parse_integer(*text);
  if (!value || *value < 0 || *value > INT32_MAX) {
    throw bad_input("the environment variable {} is \"{}\", but it must be a whole number", name, *text);
  }
  return static_cast<int>(*value);
}

// The error as the user should read it: with its rank, unless all ranks have it.
Error with_rank(const std::exception& error, int rank) {
  const bool agreed = dynamic_cast<const AgreedError*>(&error) != nullptr;
  return {status_of(error), (agreed ? "" : fmt::format("on rank {}: ", rank)) + parallel::message_of(error)};
}

void leave(std::unique_ptr<parallel::Communicator> world, parallel::ProcessWire& wire) {
  barrier(*world);
  world.reset();
  wire.close();
}

template <class Type>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Type*>(&error) != nullptr;
}

WorkerOutcome::Kind kind_of(const std::exception& error) {
  const ExitStatus status = status_of(error);
  if (is_a<PeerFailure>(error)) {
    return WorkerOutcome::Kind::peer_failure;
  }
  if (status > status_after(0)) {
    return WorkerOutcome::Kind::stopped;
  }
  if (is_a<StateMissing>(error) || status == ExitStatus::no_plan_fits) {
    return WorkerOutcome::Kind::needs_more_nodes;
  }
  if (is_a<runtime::NumericalFailure>(error) || is_a<checkpoints::NonFiniteState>(error) ||
      status == ExitStatus::bad_input) {
    return WorkerOutcome::Kind::fatal;
  }
  return WorkerOutcome::Kind::failure;
}

WorkerOutcome outcome_of(const std::exception& error, const Generation& generation) {
  // If GPUs that have already trained this job fail, their node is at fault, and not the input.
  if (const auto* gpu_error = dynamic_cast<const runtime::GpuError*>(&error);
      gpu_error != nullptr && generation.has_trained(gpu_error->node())) {
    return {
        gpu_error->node() == node_name() ? WorkerOutcome::Kind::failure : WorkerOutcome::Kind::peer_failure,
        static_cast<int>(ExitStatus::failed), error.what()};
  }
  return {.kind = kind_of(error),
          .status = static_cast<int>(status_of(error)),
          .message = parallel::message_of(error),
          .is_agreed = is_a<AgreedError>(error)};
}

// Exits without unwinding, as peers may still be reading this rank's buffers.
[[noreturn]] void quit(const std::exception& error) {
  std::fflush(nullptr);
  std::_Exit(static_cast<int>(status_of(error)));
}

int run_under_braid(const Body& body, const Preflight& preflight) {
  AgentClient agent_client(integer_variable(channel_variable).value_or(-1));
  std::signal(SIGPIPE, [](int /*signal*/) {});
  std::unique_ptr<parallel::Communicator> world;
  Generation generation;
  try {
    const WorkerConfig worker_config = agent_client.await_config();
    const PreflightResult findings = preflight.check(worker_config);
    const auto exchange = [&](const std::string& address) {
      RankAssignment rank_assignment = agent_client.await_rank({findings, address});
      generation = rank_assignment.generation;
      preflight.adopt(generation);
      return parallel::RankAddresses{rank_assignment.rank, std::move(rank_assignment.addresses)};
    };
    const auto wire = parallel::connect_processes(
        {worker_config.interface.address, worker_config.interface.name, exchange});
    world = parallel::communicator_over(wire);
    body(*world);
    leave(std::move(world), *wire);
    agent_client.report_outcome({});
    return 0;
  } catch (const std::exception& error) {
    agent_client.report_outcome(outcome_of(error, generation));
    quit(error);
  }
}

int run_under_srun_or_torchrun(const Launch& launch, const Body& body) {
  explain_own_crashes(launch.rank);
  StaticRendezvous rendezvous(
      launch, launch.kind == Launch::Kind::srun ? setup_under_srun(launch) : setup_under_torchrun(launch));
  const auto wire = parallel::connect_processes(rendezvous.bootstrap());
  std::unique_ptr<parallel::Communicator> world = parallel::communicator_over(wire);
  int status = 0;
  try {
    body(*world);
  } catch (const AgreedError& error) {
    status = launch.rank == 0 ? report(error) : static_cast<int>(error.status());
  } catch (const std::exception& error) {
    // The rendezvous is about to report which rank has died.
    if (is_a<PeerFailure>(error)) {
      std::this_thread::sleep_for(std::chrono::seconds(2));
    }
    report(with_rank(error, launch.rank));
    quit(error);
  }
  rendezvous.finish();
  leave(std::move(world), *wire);
  return status;
}

// Open MPI may abort the job for lack of shared memory, before Braid could explain it.
void warn_of_shared_memory(const Launch& launch) {
  const int local_ranks = integer_variable("OMPI_COMM_WORLD_LOCAL_SIZE").value_or(1);
  if (local_ranks < 2 || integer_variable("OMPI_COMM_WORLD_LOCAL_RANK") != 0) {
    return;
  }
  if (const auto shortage = shared_memory_shortage(local_ranks)) {
    tell_user(fmt::format("rank {} on {} may fail to reach its neighbours: {}", launch.rank, node_name(),
                          *shortage));
  }
}

int run_under_mpi(const Launch& launch, const Body& body) {
  explain_own_crashes(launch.rank);
  warn_of_shared_memory(launch);
  std::optional<WaitNotice> notice(
      [&] { return fmt::format("the other ranks in MPI_Init. {}", launch.evidence); });
  const auto wire = parallel::connect_mpi();
  notice.reset();
  if (launch.world_is_exact ? wire->size() != launch.world : wire->size() < launch.world) {
    wire->close();
    throw bad_input(
        "{} started {}, but Braid's MPI library sees {}, so each process would train its own copy. That "
        "mpirun belongs to another MPI: use `scripts/env mpirun`, or `braid launch -n {}`",
        launch.name, counted(launch.world, "rank"), wire->size(), launch.world);
  }
  std::unique_ptr<parallel::Communicator> world = parallel::communicator_over(wire);
  int status = 0;
  try {
    body(*world);
  } catch (const AgreedError& error) {
    status = wire->rank() == 0 ? report(error) : static_cast<int>(error.status());
  } catch (const std::exception& error) {
    // mpirun itself names a rank that has died, and is about to stop the others.
    if (dynamic_cast<const PeerFailure*>(&error) != nullptr) {
      std::this_thread::sleep_for(std::chrono::seconds(2));
    }
    wire->abort(status_of(error), [&] { report(with_rank(error, wire->rank())); });
  }
  leave(std::move(world), *wire);
  return status;
}

// Batch scripts export RANK=$SLURM_PROCID for PyTorch's sake, and every task that they then start inherits 0.
bool is_rank_inherited() {
  // torchrun and DeepSpeed's launcher set it for each process.
  if (environment_variable("TORCHELASTIC_RUN_ID") || environment_variable("CROSS_RANK")) {
    return false;
  }
  for (const char* count : {"SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    const bool is_stale = is_in_slurm_shell() && std::string_view(count) == "SLURM_STEP_NUM_TASKS";
    if (!is_stale && environment_variable(count) == environment_variable("WORLD_SIZE")) {
      return true;
    }
  }
  if (!is_slurm_task()) {
    return false;
  }
  if (is_started_by_slurm()) {
    return true;
  }
  if (integer_variable("RANK") == 0 && integer_variable("SLURM_PROCID") > 0) {
    throw bad_input(
        "RANK is 0, but this is Slurm's task {}. A batch script that exports RANK gives all tasks the same; "
        "leave it out, as Braid takes its ranks from Slurm",
        integer_variable("SLURM_PROCID").value_or(0));
  }
  return false;
}

}  // namespace

Launch detect_launch() {
  struct LauncherVariables {
    Launch::Kind kind;
    const char* name;
    const char* rank;
    const char* world;
  };
  // Launchers nest, as mpirun does inside a Slurm job, so the innermost comes first.
  static constexpr std::array known_launchers = {
      LauncherVariables{Launch::Kind::torchrun, "torchrun", "RANK", "WORLD_SIZE"},
      LauncherVariables{Launch::Kind::mpi, "Open MPI's mpirun", "OMPI_COMM_WORLD_RANK",
                        "OMPI_COMM_WORLD_SIZE"},
      LauncherVariables{Launch::Kind::mpi, "The mpirun of MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE"},
      LauncherVariables{Launch::Kind::mpi, "MVAPICH's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
      LauncherVariables{Launch::Kind::srun, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
  };
  if (environment_variable(channel_variable)) {
    // Across nodes, a worker starts before the ranks are counted.
    return {.kind = Launch::Kind::braid,
            .name = "braid launch",
            .rank = integer_variable("BRAID_RANK").value_or(0),
            .world = integer_variable("BRAID_WORLD").value_or(2)};
  }
  // srun sets these for MPI, but an MPI that was built without Slurm support cannot use them.
  const bool is_sruns_pmi =
      environment_variable("SLURM_STEP_NUM_TASKS") &&
      environment_variable("PMI_RANK") == environment_variable("SLURM_PROCID") &&
      environment_variable("PMI_SIZE") == environment_variable("SLURM_STEP_NUM_TASKS") &&
      !environment_variable("MPI_LOCALNRANKS");
  for (const LauncherVariables& known : known_launchers) {
    if (!environment_variable(known.rank) || !environment_variable(known.world)) {
      continue;
    }
    if (is_sruns_pmi && std::string_view(known.rank) == "PMI_RANK") {
      continue;
    }
    if (known.kind == Launch::Kind::torchrun && is_rank_inherited()) {
      continue;
    }
    if (known.kind == Launch::Kind::srun && is_in_slurm_shell()) {
      continue;
    }
    Launch launch{.kind = known.kind,
                  .name = known.name,
                  .rank = integer_variable(known.rank).value_or(0),
                  .world = integer_variable(known.world).value_or(1)};
    launch.evidence =
        fmt::format("{} is {} and {} is {}", known.rank, launch.rank, known.world, launch.world);
    // A container may say WORLD_SIZE=1 for PyTorch's sake, and mpirun still start several ranks in it.
    if (launch.kind == Launch::Kind::mpi || launch.world > 1) {
      return launch;
    }
  }
  if (const auto rank = integer_variable("PMIX_RANK"); rank && !is_in_slurm_shell()) {
    return {.kind = Launch::Kind::mpi,
            .name = "A PMIx launcher",
            .rank = *rank,
            .world = *rank + 1,
            .world_is_exact = false,
            .evidence = "PMIX_RANK is set"};
  }
  return {};
}

int run_as_rank(const Body& body, const Preflight& preflight) {
  raise_open_file_limit();
  try {
    const Launch launch = detect_launch();
    if (launch.kind == Launch::Kind::braid) {
      return run_under_braid(body, preflight);
    }
    if (launch.kind == Launch::Kind::mpi) {
      return run_under_mpi(launch, body);
    }
    if (launch.kind != Launch::Kind::none) {
      return run_under_srun_or_torchrun(launch, body);
    }
    explain_own_crashes(0);
    body(*parallel::single_rank_group());
    return 0;
  } catch (const std::exception& error) {
    return report(error);
  }
}

int report(const std::exception& error) {
  std::fflush(stdout);
  tell_user(parallel::message_of(error));
  return static_cast<int>(status_of(error));
}

}  // namespace braid::launch
