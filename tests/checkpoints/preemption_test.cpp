#include "checkpoints/preemption.h"

#include <thread>

#include "helpers.h"

namespace braid::checkpoints {
namespace {

TEST(StateLock, AllowsTheChangesThatAnotherRankHasBegunAndNoMore) {
  StateLock state_lock;
  int changes = 0;
  EXPECT_EQ(state_lock.block(), 0);
  std::thread training([&] {
    for (int step = 0; step < 5; ++step) {
      const StateLock::Guard guard(state_lock);
      ++changes;
    }
  });
  EXPECT_TRUE(state_lock.allow_until(2));
  EXPECT_EQ(changes, 2);
  EXPECT_EQ(state_lock.block(), 2);
  state_lock.unblock();
  training.join();

  const auto half_made = [&] {
    const StateLock::Guard guard(state_lock);
    throw failure("in mid change");
  };
  EXPECT_ANY_THROW(half_made());
  EXPECT_FALSE(state_lock.allow_until(6));
}

TEST(PreemptionHandler, LeavesTimeToSave) {
  EXPECT_EQ(patience_seconds(30, 1), 15);
  EXPECT_EQ(patience_seconds(30, 10), 9);
  EXPECT_EQ(patience_seconds(30, 20), 0);
}

TEST(Guarded, ChangesNothingWhileThePreemptionThreadBlocksIt) {
  struct State {
    int steps = 0;
  };
  Guarded<State> state;
  state.lock().block();
  std::thread training([&] {
    for (int step = 0; step < 3; ++step) {
      state.modify([](State& changed) { ++changed.steps; });
    }
  });
  EXPECT_TRUE(state.lock().allow_until(1));
  EXPECT_EQ(state.lock().block(), 1);
  EXPECT_EQ(state->steps, 1);
  state.lock().unblock();
  training.join();
  EXPECT_EQ(state->steps, 3);
}

}  // namespace
}  // namespace braid::checkpoints
