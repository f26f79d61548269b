#include "data/datasets/objectives.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>

#include "parallel/nn/layers/loss.h"
#include "support/error.h"

namespace braid::data {
namespace {

bool is_special(Token token, const TextRules& rules) {
  return std::ranges::binary_search(rules.specials.all, token);
}

int64_t rounded(int64_t count, double factor) { return std::llround(static_cast<double>(count) * factor); }

// The lengths of `parts` runs, none empty, that sum to `total`.
std::vector<int64_t> random_runs(int64_t total, int64_t parts, RandomKey key) {
  std::vector<int64_t> ends(parts, total);
  for (int64_t part = 0; part + 1 < parts; ++part) {
    ends[part] = 1 + key.permute(part, total - 1);
  }
  std::ranges::sort(ends);
  for (int64_t part = parts - 1; part > 0; --part) {
    ends[part] -= ends[part - 1];
  }
  return ends;
}

SpanCorruption spans_in(int64_t window, const TextRules& rules) {
  const int64_t masked = std::clamp<int64_t>(rounded(window, rules.mask_rate), 1, window - 1);
  return {.window = window,
          .masked = masked,
          .count = std::clamp<int64_t>(rounded(masked, 1 / rules.span_length), 1, window - masked)};
}

Token first_sentinel(const TextRules& rules) {
  return rules.specials.first_sentinel.value_or(rules.vocab - 1);
}

at::Tensor row(std::span<const int64_t> values, int64_t length, int64_t filler) {
  at::Tensor field = at::full({length}, filler, at::kLong);
  std::copy_n(values.begin(), std::min(length, std::ssize(values)), field.data_ptr<int64_t>());
  return field;
}

}  // namespace

TextSample next_token_sample(const MaskedTokens& text) {
  TextSample sample;
  for (size_t at = 1; at < text.tokens.size(); ++at) {
    sample.tokens.push_back(text.tokens[at - 1]);
    sample.targets.push_back(text.loss_mask[at] != 0 ? text.tokens[at] : no_target);
  }
  return sample;
}

TextSample masked_lm_sample(const MaskedTokens& text, const TextRules& rules, RandomKey key) {
  TextSample sample{{text.tokens.begin(), text.tokens.end()}, std::vector(text.tokens.size(), no_target)};
  std::vector<size_t> candidates;
  for (size_t at = 0; at < text.tokens.size(); ++at) {
    if (text.loss_mask[at] != 0 && !is_special(text.tokens[at], rules)) {
      candidates.push_back(at);
    }
  }
  const int64_t count =
      candidates.empty() ? 0 : std::max<int64_t>(1, rounded(std::ssize(candidates), rules.mask_rate));
  const int64_t ids = rules.ordinary_tokens > 0 ? std::min(rules.ordinary_tokens, rules.vocab) : rules.vocab;
  for (int64_t chosen = 0; chosen < count; ++chosen) {
    const size_t at = candidates[key.with("places").permute(chosen, std::ssize(candidates))];
    sample.targets[at] = text.tokens[at];
    const int64_t replacement = key.with("fate").with(chosen).below(10);
    if (replacement < 8) {
      sample.tokens[at] = rules.specials.mask.value_or(0);
    }
    if (replacement == 8) {
      sample.tokens[at] = key.with("token").with(chosen).below(ids);
    }
  }
  return sample;
}

TextSample source_target_sample(const MaskedTokens& text) {
  TextSample sample;
  for (size_t at = 0; at < text.tokens.size(); ++at) {
    std::vector<int64_t>& side = text.loss_mask[at] != 0 ? sample.targets : sample.tokens;
    side.push_back(text.tokens[at]);
  }
  return sample;
}

SpanCorruption plan_span_corruption(const TextRules& rules) {
  const int64_t ending = rules.specials.end ? 1 : 0;
  const auto fits = [&](const SpanCorruption& spans) {
    return spans.window - spans.masked + spans.count + ending <= rules.sequence;
  };
  SpanCorruption spans = spans_in(2, rules);
  if (!fits(spans)) {
    throw bad_input("model.sequence is {}, but span corruption needs at least 3", rules.sequence);
  }
  while (fits(spans_in(spans.window + 1, rules))) {
    spans = spans_in(spans.window + 1, rules);
  }
  if (const int64_t needed = spans.masked + spans.count + ending; needed > rules.target_sequence) {
    throw bad_input(
        "model.target_sequence is {}, but the hidden spans of a sample take {}; raise it, or lower "
        "data.mask_rate",
        rules.target_sequence, needed);
  }
  const auto last = static_cast<Token>(first_sentinel(rules) + 1 - spans.count);
  if (rules.specials.first_sentinel && !is_special(last, rules)) {
    throw bad_input(
        "a sample has {} hidden spans, but the tokenizer has fewer sentinels; lower model.sequence, or raise "
        "data.span_length",
        spans.count);
  }
  if (!rules.specials.first_sentinel && last < rules.ordinary_tokens) {
    throw bad_input(
        "model.vocab is {}, but span corruption needs {} sentinels above the text's {} tokens; raise it to "
        "{}",
        rules.vocab, spans.count, rules.ordinary_tokens, rules.ordinary_tokens + spans.count);
  }
  return spans;
}

TextSample span_corruption_sample(const std::vector<Token>& window, const SpanCorruption& spans,
                                  const TextRules& rules, RandomKey key) {
  const std::vector<int64_t> kept = random_runs(spans.window - spans.masked, spans.count, key.with("kept"));
  const std::vector<int64_t> masked = random_runs(spans.masked, spans.count, key.with("hidden"));
  TextSample sample;
  auto next = window.begin();
  for (int64_t span = 0; span < spans.count; ++span) {
    sample.tokens.insert(sample.tokens.end(), next, next + kept[span]);
    next += kept[span];
    for (auto* side : {&sample.tokens, &sample.targets}) {
      side->push_back(first_sentinel(rules) - span);
    }
    sample.targets.insert(sample.targets.end(), next, next + masked[span]);
    next += masked[span];
  }
  if (const auto end = rules.specials.end) {
    for (auto* side : {&sample.tokens, &sample.targets}) {
      side->push_back(*end);
    }
  }
  return sample;
}

Values padded(const TextSample& sample, const TextRules& rules) {
  const bool has_decoder = rules.objective == Objective::source_to_target;
  const int64_t pad = rules.specials.pad.value_or(0);
  Values fields{
      {"tokens", row(sample.tokens, rules.sequence, pad)},
      {"targets", row(sample.targets, has_decoder ? rules.target_sequence : rules.sequence, no_target)}};
  if (rules.objective != Objective::next_token) {
    fields["length"] = at::full({}, std::ssize(sample.tokens), at::kLong);
  }
  if (!has_decoder) {
    return fields;
  }
  std::vector<int64_t> decoder_inputs{0};  // T5's decoder starts with token 0.
  decoder_inputs.insert(decoder_inputs.end(), sample.targets.begin(), sample.targets.end());
  fields["target_tokens"] = row(decoder_inputs, rules.target_sequence, pad);
  return fields;
}

}  // namespace braid::data
