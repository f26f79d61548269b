#include "config/schema/training_config.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/range.h"

namespace braid::config {

// Earlier steps may have had another batch, so the epochs are counted from the cursor.
int64_t step_count(const TrainConfig& train, int64_t samples, const parallel::Progress& progress) {
  if (train.steps) {
    return *train.steps;
  }
  const double wanted = std::round(train.epochs.value_or(1) * static_cast<double>(samples));
  const int64_t taken = std::accumulate(progress.cursors.begin(), progress.cursors.end(), int64_t{0});
  const int64_t left = std::max<int64_t>(0, static_cast<int64_t>(std::min(wanted, 1e18)) - taken);
  return std::max<int64_t>(1, progress.step + ceil_div(left, train.batch));
}

}  // namespace braid::config
