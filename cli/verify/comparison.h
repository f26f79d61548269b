#pragma once

#include "cli/verify/trial.h"

namespace braid::cli {

/// The largest relative difference of each kind between two records.
struct Differences {
  double loss = 0;
  double validation_loss = 0;
  double gradient = 0;  ///< Of any tensor at any step, or of the reported norm.
  double weights = 0;

  double largest() const;
};

std::string to_string(const Differences& differences);

/// Each tensor's difference is relative to its own norm, or to a thousandth of all trained ones' if that is
/// larger: a key bias's true gradient is zero, so it holds only noise. Anything missing or not a number
/// counts as infinitely different.
Differences compare(const ModelSpec& spec, const Record& expected, const Record& actual);

}  // namespace braid::cli
