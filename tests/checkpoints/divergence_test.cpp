#include "checkpoints/divergence.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "support/random.h"

namespace braid::checkpoints {
namespace {

// For each divergence, its step and the last good weights.
std::vector<std::pair<int64_t, int64_t>> divergences_of(const std::function<double(int64_t)>& loss_at) {
  parallel::LossTrend trend;
  std::vector<std::pair<int64_t, int64_t>> found;
  for (int64_t step = 1; step <= 2000; ++step) {
    if (observe_loss(trend, step, loss_at(step))) {
      found.emplace_back(step, last_good_weights(trend));
    }
  }
  return found;
}

TEST(Divergence, IsNotSeenInNoisyCurvesThatFall) {
  for (int seed = 0; seed < 300; ++seed) {
    const RandomKey key = RandomKey(seed);
    const double floor = std::array{0.0, 0.5, 2.0, -3.0}[seed % 4];
    const double noise = std::array{0.01, 0.1, 0.25}[seed % 3];
    const auto loss_at = [&](int64_t step) {
      const double spike = step % 300 == 0 ? 50 : 0;
      return spike + (floor + 5 * std::exp(static_cast<double>(-step) / (20 + seed))) *
                         (1 + noise * key.with(step).normal());
    };
    EXPECT_TRUE(divergences_of(loss_at).empty()) << seed;
  }
}

TEST(Divergence, IsReportedOnceForEachJump) {
  const auto loss_at = [](int64_t step) { return (step > 100 && step <= 200) || step > 1000 ? 400.0 : 4.0; };
  EXPECT_EQ(divergences_of(loss_at), (std::vector<std::pair<int64_t, int64_t>>{{103, 99}, {1003, 999}}));
}

TEST(Divergence, DoesNotEndWithOneGoodStep) {
  const auto loss_at = [](int64_t step) { return step > 100 && step % 5 != 0 ? 400.0 : 4.0; };
  EXPECT_EQ(divergences_of(loss_at), (std::vector<std::pair<int64_t, int64_t>>{{103, 99}}));
}

TEST(Divergence, OfASlowClimbGoesBackToItsFoot) {
  const auto found =
      divergences_of([](int64_t step) { return 4 + 0.01 * std::max(0.0, static_cast<double>(step) - 500); });
  ASSERT_EQ(found.size(), 1);
  EXPECT_NEAR(found[0].second, 510, 10);
}

}  // namespace
}  // namespace braid::checkpoints
