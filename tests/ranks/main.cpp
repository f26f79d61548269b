// Run alone, the suite's ranks are threads. Under mpirun they use MPI, and as `rank_tests launch 8`, UCX.
#include <gtest/gtest.h>

#include "device.h"
#include "kernels/cpu/memory_pool.h"
#include "launch/launcher.h"
#include "launch/worker/rank.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/in_process.h"
#include "ranks/ranks.h"
#include "runtime/engine/resources.h"
#include "support/error.h"

namespace braid {
namespace {

parallel::Communicator* processes = nullptr;
SuiteSetting this_run;

int run_suite(parallel::Communicator& world) {
  // Threads are the cheapest ranks, so they try the most plans, and MPI and UCX try different ones. NCCL
  // takes a second to make each group.
  if (testing_gpu()) {
    this_run.plans_to_try = 2;
  }
  if (world.size() > 1) {
    processes = &world;
    this_run = {.most_ranks = std::min(8, world.size()),
                .plans_to_try = is_long_run() && !testing_gpu() ? 2 : 1,
                .first_seed = launch::detect_launch().kind == launch::Launch::Kind::mpi ? 2 : 0,
                .ranks_have_own_allocators = true};
  }
  // Threads run every case. By default, processes repeat those in which the transport matters most.
  if (world.size() > 1 && !testing_gpu() && !is_long_run() && GTEST_FLAG_GET(filter) == "*") {
    GTEST_FLAG_SET(filter,
                   "*-OneToEight*:TwoToEight*:Equality.Holds*:Equality.AResume*:Equality.Fr*:"
                   "ExpertEquality.HoldsWithAllTokens*:ContextEquality.HoldsWithMoreRanks*:"
                   "LossScale.AnOverflow*");
  }
  this_run.repeats_every_bit = !testing_gpu();
  this_run.memory_scale = testing_gpu() ? 64 : 1;
  this_run.has_bf16 =
      runtime::claim_resources(runtime::place_ranks(device_choice(), world)).fastest_precision !=
      Precision::fp16;
  // An error on one rank must stop them all, not leave the rest waiting in a collective.
  GTEST_FLAG_SET(catch_exceptions, world.size() == 1);
  return RUN_ALL_TESTS();
}

}  // namespace

const SuiteSetting& setting() { return this_run; }

void on_ranks(int ranks, const std::function<void(parallel::Communicator&)>& body) {
  if (ranks > this_run.most_ranks) {
    GTEST_SKIP() << "it needs " << ranks << " ranks";
  }
  if (processes == nullptr) {
    return parallel::run_in_process(ranks, body);
  }
  on_first_ranks(*processes, ranks, body);
}

}  // namespace braid

int main(int argc, char** argv) try {
  using namespace braid;
  kernels::memory_pool::install();
  if (argc >= 3 && std::string(argv[1]) == "launch") {
    return launch::launch_locally(std::stoi(argv[2]), {argv + 3, argv + argc});
  }
  testing::InitGoogleTest(&argc, argv);
  return launch::run_as_rank([](parallel::Communicator& world) {
    if (run_suite(world) != 0) {
      throw failure("a test failed");
    }
  });
} catch (const std::exception& error) {
  return braid::launch::report(error);
}
