// Runs the kernel and rank suites, and those of this folder, on simulated GPUs. Each rank sees a GPU of its
// own and uses NCCL. With --one-gpu, they all share one.
#include <gtest/gtest.h>

#include "kernels/cpu/memory_pool.h"
#include "parallel/comm/in_process.h"
#include "ranks/ranks.h"
#include "simulated_gpu/machine.h"

namespace braid {
namespace {

SuiteSetting this_run{.plans_to_try = is_long_run() ? 2 : 1, .ranks_have_own_allocators = true};

// A test that provokes a fault resets the machine itself.
class Inspector final : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    EXPECT_EQ(simulated::machine().fault, "");
    EXPECT_EQ(simulated::machine().open_communicators, 0);
    for (const simulated::Gpu& gpu : simulated::machine().gpus) {
      EXPECT_EQ(gpu.used_bytes, 0);
    }
    simulated::machine().reset();
  }
};

}  // namespace

const SuiteSetting& setting() { return this_run; }

void on_ranks(int ranks, const std::function<void(parallel::Communicator&)>& body) {
  parallel::run_in_process(ranks, [&](parallel::Communicator& world) {
    simulated::show_gpus({this_run.ranks_have_own_allocators ? world.rank() : 0});
    body(world);
  });
}

}  // namespace braid

int main(int argc, char** argv) {
  braid::kernels::memory_pool::install();
  testing::InitGoogleTest(&argc, argv);
  if (argc > 1 && std::string_view(argv[1]) == "--one-gpu") {
    braid::this_run.ranks_have_own_allocators = false;
  }
  // These repeat, on other numbers of ranks or with other settings, what the rest ask of a GPU.
  if (!braid::is_long_run() && GTEST_FLAG_GET(filter) == "*") {
    GTEST_FLAG_SET(filter,
                   "*-OneToEight*/0:OneToEight*/3:OneToEight*/4:OneToEight*/5:OneToEight*/6:OneToEight*/7:"
                   "TwoToEight*/1:TwoToEight*/3:TwoToEight*/4:TwoToEight*/5:TwoToEight*/6:"
                   "Equality.AResume*:*ForEachOptimizer:Equality.FrozenStages*:Equality.Freezing*:"
                   "MemoryDryRun.BeforeASwitch*:MemoryDryRun.LayersBefore*:LossScale.AResume*");
  }
  testing::UnitTest::GetInstance()->listeners().Append(new braid::Inspector);
  return RUN_ALL_TESTS();
}
