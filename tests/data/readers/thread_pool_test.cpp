#include "data/corpus/thread_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <numeric>
#include <thread>

namespace braid::data {
namespace {

TEST(MapInOrder, GivesResultsInOrderAndReadsOnlyAFewItemsAhead) {
  constexpr int count = 5000;
  int produced = 0;
  int max_ahead = 0;
  std::vector<int> results;
  map_in_order([&] { return produced < count ? std::optional(produced++) : std::nullopt; },
               [](int item) { return item; },
               [&](int item) {
                 results.push_back(item);
                 max_ahead = std::max(max_ahead, produced - item);
               });
  std::vector<int> expected(count);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(results, expected);
  EXPECT_EQ(max_ahead, 2 * ThreadPool().max_threads() + 1);
}

TEST(MapInOrder, ThrowsTheErrorOfTheEarliestItemEvenIfALaterOneFailsFirst) {
  std::latch later_has_failed(1);
  int produced = 0;
  const auto next = [&] {
    if (produced == 2) {
      later_has_failed.count_down();
      throw std::length_error("item 2");
    }
    return std::optional(produced++);
  };
  const auto work = [&](int item) {
    later_has_failed.wait();
    if (item == 1) {
      throw std::domain_error("item 1");
    }
    return item;
  };
  std::vector<int> results;
  EXPECT_THROW(map_in_order(next, work, [&](int item) { results.push_back(item); }), std::domain_error);
  EXPECT_EQ(results, std::vector{0});
}

TEST(MapInOrder, AnErrorStopsTheReadingAndWaitsForRunningWork) {
  size_t produced = 0;
  std::atomic<int> running = 0;
  const auto work = [&](size_t item) {
    ++running;
    std::this_thread::yield();
    --running;
    return item;
  };
  EXPECT_THROW(map_in_order([&] { return std::optional(produced++); }, work,
                            [](size_t /*item*/) { throw std::domain_error("the disk is full"); }),
               std::domain_error);
  EXPECT_EQ(produced, 2 * ThreadPool().max_threads() + 1);
  EXPECT_EQ(running, 0);
}

}  // namespace
}  // namespace braid::data
