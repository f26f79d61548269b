#include "parallel/comm/in_process.h"

#include <ATen/ops/zeros.h>

#include <atomic>

#include "helpers.h"
#include "parallel/comm/agreement.h"

namespace braid::parallel {
namespace {

TEST(InProcess, AFailureWakesTheOtherRanksAndIsTheCauseReported) {
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"the real cause"}, [] {
    run_in_process(4, [](Communicator& world) {
      if (world.rank() == 2) {
        throw bad_input("the real cause");
      }
      barrier(world);
    });
  }));
}

TEST(InProcess, ARankThatLeavesEarlyIsAnErrorNotAHang) {
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"rank 1 ended without"}, [] {
    run_in_process(2, [](Communicator& world) {
      if (world.rank() == 0) {
        barrier(world);
      }
    });
  }));
}

TEST(InProcess, MessagesOfDifferentSizesAreAnError) {
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"out of step"}, [] {
    run_in_process(2, [](Communicator& world) { world.all_gather(at::zeros({2, 3 + world.rank()})).wait(); });
  }));
}

TEST(InProcess, BadArgumentsAreRefusedBeforeAnythingIsSent) {
  run_in_process(2, [](Communicator& world) {
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"not contiguous"},
                           [&] { world.all_reduce(at::zeros({2, 2}).t()).wait(); }));
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"3 elements do not divide among 2"},
                           [&] { world.all_gather(at::zeros({3})).wait(); }));
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"named itself"},
                           [&] { world.exchange({{world.rank(), at::zeros({1})}}, {}).wait(); }));
  });
}

TEST(InProcess, ATransferAdvancesWhileItsRankIsBusy) {
  std::atomic<bool> peer_has_finished = false;
  run_in_process(2, [&](Communicator& world) {
    const at::Tensor data = at::zeros({4'000'000}).add_(1);
    const Work sum = world.all_reduce(data);
    // Rank 0 does not wait, so rank 1 can only finish if rank 0's part moves in the background.
    if (world.rank() == 0) {
      peer_has_finished.wait(false);
    }
    sum.wait();
    peer_has_finished = true;
    peer_has_finished.notify_all();
    EXPECT_TRUE(data.eq(2).all().item<bool>());
  });
}

}  // namespace
}  // namespace braid::parallel
