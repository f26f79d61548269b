#include "data/datasets/text.h"

#include <algorithm>

#include "data/datasets/objectives.h"
#include "support/checksum.h"
#include "support/error.h"
#include "support/text.h"

namespace braid::data {
namespace {

class SyntheticTokens final : public TokenSource {
 public:
  SyntheticTokens(int64_t size, int64_t vocab, RandomKey key) : size_(size), vocab_(vocab), key_(key) {}

  int64_t size() const override { return size_; }

  void read(int64_t start, std::span<int64_t> tokens) const override {
    for (int64_t& token : tokens) {
      token = key_.with(start++).below(vocab_);
    }
  }

 private:
  int64_t size_;
  int64_t vocab_;
  RandomKey key_;
};

class TextSamples : public Dataset {
 public:
  explicit TextSamples(TextRules rules) : rules_(std::move(rules)) {
    if (rules_.objective != Objective::masked_tokens || rules_.specials.mask) {
      return;
    }
    throw bad_input(
        "the model guesses masked tokens, but the data has no mask token; set data.mask_token, or a "
        "data.tokenizer that has one");
  }

  Values load(int64_t index, RandomKey key) const final { return padded(build_sample(index, key), rules_); }

  int64_t target_count(int64_t index, RandomKey key) const override {
    return std::ranges::count_if(build_sample(index, key).targets,
                                 [](int64_t target) { return target >= 0; });
  }

 protected:
  const TextRules& rules() const { return rules_; }
  virtual TextSample build_sample(int64_t index, RandomKey key) const = 0;

 private:
  TextRules rules_;
};

// Sample i starts at token i × `stride`. To predict the next token, it also reads the first of sample i + 1.
struct Window {
  int64_t stride = 0;
  int64_t overlap = 0;

  int64_t length() const { return stride + overlap; }
};

Window window_of(const TextRules& rules) {
  if (rules.objective == Objective::next_token) {
    return {rules.sequence, 1};
  }
  if (rules.objective == Objective::source_to_target) {
    return {plan_span_corruption(rules).window};
  }
  const int64_t added_tokens = std::ssize(rules.specials.prefix) + std::ssize(rules.specials.suffix);
  if (rules.sequence <= added_tokens) {
    throw bad_input("model.sequence is {}, but the tokenizer adds {} to each sample; raise it",
                    rules.sequence, counted(added_tokens, "token"));
  }
  return {rules.sequence - added_tokens};
}

class PackedWindows final : public TextSamples {
 public:
  PackedWindows(std::shared_ptr<const TokenSource> source, Range tokens, const TextRules& rules,
                std::optional<int64_t> max_samples)
      : TextSamples(rules),
        source_(std::move(source)),
        first_(tokens.begin),
        window_(window_of(rules)),
        spans_(rules.objective == Objective::source_to_target ? plan_span_corruption(rules)
                                                              : SpanCorruption()),
        size_(std::min(max_samples.value_or(INT64_MAX), (tokens.size() - window_.overlap) / window_.stride)) {
  }

  int64_t size() const override { return size_; }

  int64_t target_count(int64_t index, RandomKey key) const override {
    if (rules().objective == Objective::masked_tokens) {
      return TextSamples::target_count(index, key);
    }
    return spans_.count > 0 ? spans_.masked + spans_.count + (rules().specials.end ? 1 : 0) : window_.stride;
  }

  std::string fingerprint() const override {
    constexpr int parts = 256;
    constexpr int64_t max_tokens_per_part = fingerprint_tokens / parts;
    Checksum checksum;
    std::vector<int64_t> tokens;
    for (int part = 0; part < parts; ++part) {
      const Range range = split(size_ * window_.stride + window_.overlap, {part, parts});
      tokens.resize(std::min(range.size(), max_tokens_per_part));
      source_->read(first_ + range.begin, tokens);
      checksum.add(std::as_bytes(std::span(tokens)));
    }
    return checksum.text();
  }

 private:
  TextSample build_sample(int64_t index, RandomKey key) const override {
    std::vector<int64_t> ids(window_.length());
    source_->read(first_ + index * window_.stride, ids);
    MaskedTokens text{{ids.begin(), ids.end()}, std::vector<uint8_t>(ids.size(), 1)};
    if (rules().objective == Objective::next_token) {
      return next_token_sample(text);
    }
    if (rules().objective == Objective::source_to_target) {
      return span_corruption_sample(text.tokens, spans_, rules(), key);
    }
    const SpecialTokens& specials = rules().specials;
    text.tokens.insert(text.tokens.begin(), specials.prefix.begin(), specials.prefix.end());
    text.tokens.insert(text.tokens.end(), specials.suffix.begin(), specials.suffix.end());
    text.loss_mask.insert(text.loss_mask.begin(), specials.prefix.size(), 0);
    text.loss_mask.resize(text.tokens.size(), 0);
    return masked_lm_sample(text, rules(), key);
  }

  std::shared_ptr<const TokenSource> source_;
  int64_t first_;
  Window window_;
  SpanCorruption spans_;
  int64_t size_;
};

class PaddedExamples final : public TextSamples {
 public:
  PaddedExamples(std::shared_ptr<const Examples> examples, const TextRules& rules)
      : TextSamples(rules), examples_(std::move(examples)) {}

  int64_t size() const override { return examples_->size(); }

 private:
  TextSample build_sample(int64_t index, RandomKey key) const override {
    const MaskedTokens text = examples_->read(index);
    if (rules().objective == Objective::next_token) {
      return next_token_sample(text);
    }
    return rules().objective == Objective::masked_tokens ? masked_lm_sample(text, rules(), key)
                                                         : source_target_sample(text);
  }

  std::shared_ptr<const Examples> examples_;
};

}  // namespace

std::unique_ptr<Dataset> window_samples(std::shared_ptr<const TokenSource> source, Range tokens,
                                        const TextRules& rules, std::optional<int64_t> max_samples,
                                        const std::string& subject, const std::string& remedy) {
  if (const Window window = window_of(rules); tokens.size() < window.length()) {
    throw bad_input("{} is too short: it has {}, but one sample needs {}{}; {}, or lower model.sequence",
                    subject, counted(tokens.size(), "token"),
                    window.overlap > 0 ? "model.sequence + 1 = " : "", window.length(), remedy);
  }
  return std::make_unique<PackedWindows>(std::move(source), tokens, rules, max_samples);
}

std::unique_ptr<Dataset> example_samples(std::shared_ptr<const Examples> examples, const TextRules& rules) {
  return std::make_unique<PaddedExamples>(std::move(examples), rules);
}

std::unique_ptr<Dataset> synthetic_text(int64_t samples, const TextRules& rules, RandomKey key) {
  const Window window = window_of(rules);
  const int64_t tokens = samples * window.stride + window.overlap;
  return std::make_unique<PackedWindows>(std::make_shared<SyntheticTokens>(tokens, rules.vocab, key),
                                         Range{0, tokens}, rules, samples);
}

}  // namespace braid::data
