// The training objectives: how tokens become a sample's inputs, targets and loss mask.
#pragma once

#include <algorithm>

#include "data/datasets/text.h"

namespace braid::data {

/// Before padding. The loss mask is part of the targets: a position that is masked out has `no_target`.
struct TextSample {
  std::vector<int64_t> tokens;
  std::vector<int64_t> targets;

  int64_t target_count() const {
    return std::ranges::count_if(targets, [](int64_t target) { return target >= 0; });
  }
};

/// Causal language modelling. Each token predicts the next, and the loss mask keeps only the answers, as in
/// SFT.
TextSample next_token_sample(const MaskedTokens& text);

/// Masked language modelling. Chooses `mask_rate` of the marked tokens that are not special, and at least
/// one. As for BERT, eight in ten of those become the mask token, one a random token, and one stays.
TextSample masked_lm_sample(const MaskedTokens& text, const TextRules& rules, RandomKey key);

/// For a pair: the prompt is the encoder's source, and the answer is the decoder's target.
TextSample source_target_sample(const MaskedTokens& text);

/// How T5's span corruption divides a window.
struct SpanCorruption {
  int64_t window = 0;
  int64_t masked = 0;  ///< The number of masked tokens.
  int64_t count = 0;
};

/// For the longest window whose source fits. It is bad input if the target or the sentinels do not.
SpanCorruption plan_span_corruption(const TextRules& rules);

/// The source has a sentinel in place of each span, and the target has each sentinel followed by its span.
TextSample span_corruption_sample(const std::vector<Token>& window, const SpanCorruption& spans,
                                  const TextRules& rules, RandomKey key);

/// Pads the sample to the sequence length, as the model's fields.
Values padded(const TextSample& sample, const TextRules& rules);

}  // namespace braid::data
