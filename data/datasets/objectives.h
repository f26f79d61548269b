// Turns tokens into a sample's inputs and targets.
#pragma once

#include "data/datasets/text.h"

namespace braid {

/// Before padding. A target is `no_target` where nothing is to be learnt.
struct TextSample {
  std::vector<int64_t> tokens;
  std::vector<int64_t> targets;
};

/// Each token predicts the next, if that belongs to an answer.
TextSample next_token_sample(const MarkedTokens& text);

/// Chooses the rules' share of the marked tokens that are not special, and at least one. As for BERT, eight
/// in ten of those become the mask token, one a random token, and one stays.
TextSample masked_lm_sample(const MarkedTokens& text, const TextRules& rules, RandomKey key);

/// What is not marked is the source, and the rest is the target.
TextSample source_target_sample(const MarkedTokens& text);

/// How T5's span corruption divides a window.
struct SpanCorruption {
  int64_t window = 0;
  int64_t masked = 0;  ///< Tokens.
  int64_t count = 0;
};

/// For the longest window whose source fits. It is bad input if the target or the sentinels do not.
SpanCorruption plan_span_corruption(const TextRules& rules);

/// The source has a sentinel in place of each span, and the target has each sentinel followed by its span.
TextSample span_corruption_sample(const std::vector<Token>& window, const SpanCorruption& spans,
                                  const TextRules& rules, RandomKey key);

/// The model's fields.
Values padded(const TextSample& sample, const TextRules& rules);

}  // namespace braid
