#include "data/datasets/text.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <utility>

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
    return build_sample(index, key).target_count();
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

  Lengths lengths(int64_t index, RandomKey key) const override {
    Lengths found{.targets = target_count(index, key)};
    if (rules().objective == Objective::next_token) {
      found.sequences = document_lengths(first_ + index * window_.stride);
    } else if (rules().objective == Objective::masked_tokens) {
      found.sequences = {rules().sequence};
    } else {
      found.sequences = {spans_.window - spans_.masked + spans_.count + (rules().specials.end ? 1 : 0)};
      found.decoder_sequences = {found.targets};
    }
    return found;
  }

  std::optional<LengthLimits> length_limits() const override {
    const TokenCounts tokens = lengths(0, {}).tokens();
    const bool is_full = rules().objective == Objective::next_token
                             ? !rules().isolates_documents
                             : tokens.input == rules().sequence && tokens.decoder > 0 &&
                                   tokens.decoder == rules().target_sequence;
    return LengthLimits{.sample = tokens, .sequence = tokens.input, .is_full = is_full};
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
  // The parts of the window from `start` on. Unless documents are isolated, it is one.
  std::vector<int64_t> document_lengths(int64_t start) const {
    const int64_t end = start + window_.stride;
    std::vector<int64_t> lengths;
    if (rules().isolates_documents) {
      for (const int64_t next : source_->document_starts(start + 1, end)) {
        lengths.push_back(next - std::exchange(start, next));
      }
    }
    lengths.push_back(end - start);
    return lengths;
  }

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

class ExampleSamples final : public TextSamples {
 public:
  ExampleSamples(std::shared_ptr<const Examples> examples, const TextRules& rules)
      : TextSamples(rules), examples_(std::move(examples)) {}

  int64_t size() const override { return examples_->size(); }

  int64_t target_count(int64_t index, RandomKey key) const override {
    return rules().objective == Objective::next_token ? examples_->target_count(index)
                                                      : TextSamples::target_count(index, key);
  }

  Lengths lengths(int64_t index, RandomKey key) const override {
    const TokenCounts tokens = tokens_in(index);
    return {.sequences = {tokens.input},
            .decoder_sequences = std::vector<int64_t>(tokens.decoder > 0 ? 1 : 0, tokens.decoder),
            .targets = target_count(index, key)};
  }

  std::optional<LengthLimits> length_limits() const override {
    TokenCounts most;
    for (int64_t index = 0; index < size(); ++index) {
      const TokenCounts tokens = tokens_in(index);
      most = {std::max(most.input, tokens.input), std::max(most.decoder, tokens.decoder)};
    }
    return LengthLimits{.sample = most, .sequence = most.input};
  }

 private:
  // An empty source or answer is one token of padding.
  TokenCounts tokens_in(int64_t index) const {
    if (rules().objective != Objective::source_to_target) {
      return {std::max<int64_t>(
          1, examples_->length(index) - (rules().objective == Objective::next_token ? 1 : 0))};
    }
    int64_t answer = examples_->target_count(index);
    // That count leaves out the first token, which is the answer's if there is no source.
    if (answer + 1 >= examples_->length(index)) {
      answer = std::ssize(source_target_sample(examples_->read(index)).targets);
    }
    return {std::max<int64_t>(1, examples_->length(index) - answer), std::max<int64_t>(1, answer)};
  }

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

// The loss is a mean over the pairs, so each counts as one target.
class PreferencePairs final : public Dataset {
 public:
  explicit PreferencePairs(std::shared_ptr<const Examples> answers) : answers_(std::move(answers)) {}

  int64_t size() const override { return answers_->size() / 2; }

  Values load(int64_t index, RandomKey /*key*/) const override {
    const TextSample chosen = next_token_sample(answers_->read(2 * index));
    const TextSample rejected = next_token_sample(answers_->read(2 * index + 1));
    return {{"tokens", at::cat({at::tensor(chosen.tokens), at::tensor(rejected.tokens)})},
            {"targets", at::cat({at::tensor(chosen.targets), at::tensor(rejected.targets)})}};
  }

  Lengths lengths(int64_t index, RandomKey /*key*/) const override {
    return {.sequences = {inputs_of(2 * index), inputs_of(2 * index + 1)},
            .targets = answers_->target_count(2 * index) + answers_->target_count(2 * index + 1)};
  }

  std::optional<LengthLimits> length_limits() const override {
    LengthLimits limits{.sequence_group = 2};
    for (int64_t chosen = 0; chosen < answers_->size(); chosen += 2) {
      limits.sample.input = std::max(limits.sample.input, inputs_of(chosen) + inputs_of(chosen + 1));
      limits.sequence = std::max({limits.sequence, inputs_of(chosen), inputs_of(chosen + 1)});
    }
    return limits;
  }

 private:
  int64_t inputs_of(int64_t answer) const { return answers_->length(answer) - 1; }

  std::shared_ptr<const Examples> answers_;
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
  if (rules.objective == Objective::preference) {
    return std::make_unique<PreferencePairs>(std::move(examples));
  }
  return std::make_unique<ExampleSamples>(std::move(examples), rules);
}

std::unique_ptr<Dataset> synthetic_text(int64_t samples, const TextRules& rules, RandomKey key) {
  const Window window = window_of(rules);
  const int64_t tokens = samples * window.stride + window.overlap;
  return std::make_unique<PackedWindows>(std::make_shared<SyntheticTokens>(tokens, rules.vocab, key),
                                         Range{0, tokens}, rules, samples);
}

}  // namespace braid::data
