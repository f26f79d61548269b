// Samples for sequence classification: "tokens", padded on the right, their "length", and "labels".
#pragma once

#include "data/datasets/text.h"

namespace braid::data {

/// One sample for each example. They must have labels.
std::unique_ptr<Dataset> labelled_samples(std::shared_ptr<const Examples> examples, const TextRules& rules);

/// Random tokens other than the pad token, which fill from half of the sequence to all of it, and random
/// labels.
std::unique_ptr<Dataset> synthetic_labelled_samples(int64_t samples, const TextRules& rules, int64_t classes,
                                                    RandomKey key);

/// The label of all the examples in the range, if they have the same.
std::optional<int64_t> only_label(const Examples& examples, Range range);

}  // namespace braid::data
