// Finds a loss that has blown up and stayed finite.
#pragma once

#include "parallel/progress.h"

namespace braid::checkpoints {

/// Adds a step's loss. True at the step that shows a divergence: the third in a row whose loss is far above
/// the lowest that the run has reached. It is true again only after the loss has come back.
bool observe_loss(parallel::LossTrend& trend, int64_t step, double loss);

/// The last step after which the weights are known to have been good.
int64_t last_good_weights(const parallel::LossTrend& trend);

}  // namespace braid::checkpoints
