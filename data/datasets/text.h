// Samples for the text models.
#pragma once

#include "data/corpus/corpus.h"
#include "data/datasets/dataset.h"

namespace braid::data {

/// How a job turns tokens into samples. Every id is within the vocabulary.
struct TextRules {
  Objective objective = Objective::next_token;
  int64_t vocab = 0;
  int64_t sequence = 0;
  int64_t target_sequence = 0;
  SpecialTokens specials;
  int64_t ordinary_tokens = 0;  ///< Ids below this may occur in the text, so they cannot be sentinels.
  double mask_rate = 0;
  double span_length = 0;
  bool isolates_documents = false;
};

/// The fingerprint of windows covers all of up to this many tokens.
inline constexpr int64_t fingerprint_tokens = 1 << 24;

/// Packing: cuts the range `tokens` of a source into consecutive samples. If it is too short for one, that is
/// bad input, which names `subject` and offers `remedy`.
std::unique_ptr<Dataset> window_samples(std::shared_ptr<const TokenSource> source, Range tokens,
                                        const TextRules& rules, std::optional<int64_t> max_samples,
                                        const std::string& subject, const std::string& remedy);

/// One sample for each example, or for each preference pair. A pair's fields have both answers, end to end.
std::unique_ptr<Dataset> example_samples(std::shared_ptr<const Examples> examples, const TextRules& rules);

/// Windows of uniform random tokens, which are computed instead of stored.
std::unique_ptr<Dataset> synthetic_text(int64_t samples, const TextRules& rules, RandomKey key);

}  // namespace braid::data
