#include "checkpoints/divergence.h"

#include <algorithm>
#include <cmath>

namespace braid::checkpoints {
namespace {

constexpr double trend_smoothing = 0.1;
constexpr int64_t steps_to_know_noise = 10;
constexpr int64_t high_steps_to_diverge = 3;
constexpr int64_t good_steps_to_recover = 10;
constexpr double largest_tracked_loss = 1e100;

// How far above its lowest a loss must be to count as high. The second term is for a loss near zero.
double high_margin(const parallel::LossTrend& trend) {
  if (trend.steps < steps_to_know_noise) {
    return 4 * std::max(1.0, std::abs(trend.lowest));
  }
  return std::max({std::abs(trend.lowest) / 2, (trend.first - trend.lowest) / 4, 5 * trend.noise_at_lowest});
}

double good_margin(const parallel::LossTrend& trend) {
  return std::max(std::abs(trend.lowest) / 20, 2 * trend.noise_at_lowest);
}

}  // namespace

bool observe_loss(parallel::LossTrend& trend, int64_t step, double loss) {
  loss = std::clamp(loss, -largest_tracked_loss, largest_tracked_loss);
  if (trend.steps == 0) {
    trend = {.first = loss, .mean = loss, .lowest = loss};
  }
  if (loss > trend.lowest + high_margin(trend)) {
    const bool had_diverged = trend.steps_to_recover > 0;
    const bool has_diverged = ++trend.high_steps >= high_steps_to_diverge || had_diverged;
    if (has_diverged) {
      trend.steps_to_recover = good_steps_to_recover;
    }
    return has_diverged && !had_diverged;
  }

  trend.high_steps = 0;
  if (loss <= trend.lowest + good_margin(trend)) {
    trend.steps_to_recover = std::max<int64_t>(0, trend.steps_to_recover - 1);
    if (trend.steps_to_recover == 0) {
      trend.last_good_step = step;
    }
  }
  // Until there are enough steps, these are plain means.
  const double weight = std::max(trend_smoothing, 1 / static_cast<double>(++trend.steps));
  trend.noise = std::lerp(trend.noise, std::abs(loss - trend.mean), weight);
  trend.mean = std::lerp(trend.mean, loss, weight);
  if (trend.mean < trend.lowest || trend.steps == steps_to_know_noise) {
    trend.noise_at_lowest = trend.noise;
  }
  trend.lowest = std::min(trend.lowest, trend.mean);
  return false;
}

// A step's loss is that of the weights before it.
int64_t last_good_weights(const parallel::LossTrend& trend) { return trend.last_good_step - 1; }

}  // namespace braid::checkpoints
