#include "support/crash.h"

#include <gtest/gtest.h>

#include <csignal>
#include <latch>
#include <thread>

namespace braid {
namespace {

void crash_on_threads(int count) {
  explain_own_crashes(3);
  std::latch start(count);
  std::vector<std::jthread> threads(count);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      start.count_down();
      while (!start.try_wait()) {
      }
      std::raise(SIGILL);
    });
  }
}

TEST(Crash, IsReportedOnceEvenIfAllThreadsCrash) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (int trial = 0; trial < 3; ++trial) {
    EXPECT_EXIT(crash_on_threads(4), testing::KilledBySignal(SIGILL),
                "^braid: rank 3 was killed by signal 4 [^\n]*\n  It ran on [^\n]*\n$");
  }
}

}  // namespace
}  // namespace braid
