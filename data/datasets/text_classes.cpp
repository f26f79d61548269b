#include "data/datasets/text_classes.h"

#include <ATen/ops/full.h>

#include <algorithm>

namespace braid::data {
namespace {

class LabelledSamples final : public Dataset {
 public:
  LabelledSamples(std::shared_ptr<const Examples> examples, const TextRules& rules)
      : examples_(std::move(examples)), sequence_(rules.sequence), pad_(rules.specials.pad.value_or(0)) {}

  int64_t size() const override { return examples_->size(); }

  Values load(int64_t index, RandomKey /*key*/) const override {
    const std::vector<Token> tokens = examples_->read(index).tokens;
    const int64_t length = std::min(sequence_, std::ssize(tokens));
    const at::Tensor padded = at::full({sequence_}, pad_, at::kLong);
    std::copy_n(tokens.begin(), length, padded.data_ptr<int64_t>());
    return {{"tokens", padded},
            {"length", at::full({}, length, at::kLong)},
            {"labels", at::full({}, examples_->label(index), at::kLong)}};
  }

  Lengths lengths(int64_t index, RandomKey /*key*/) const override {
    return {.sequences = {examples_->length(index)}, .targets = 1};
  }

 private:
  std::shared_ptr<const Examples> examples_;
  int64_t sequence_;
  Token pad_;
};

class SyntheticLabelledExamples final : public Examples {
 public:
  SyntheticLabelledExamples(int64_t size, TextRules rules, int64_t classes, RandomKey key)
      : size_(size), rules_(std::move(rules)), classes_(classes), key_(key) {}

  int64_t size() const override { return size_; }

  MaskedTokens read(int64_t index) const override {
    const RandomKey tokens = key_.with("tokens").with(index);
    const int64_t count = length(index);
    MaskedTokens example{std::vector<Token>(count), std::vector<uint8_t>(count)};
    for (int64_t place = 0; place < count; ++place) {
      const int64_t past_pad = 1 + tokens.with(place).below(std::max<int64_t>(1, rules_.vocab - 1));
      example.tokens[place] = static_cast<Token>((rules_.specials.pad.value_or(0) + past_pad) % rules_.vocab);
    }
    return example;
  }

  int64_t length(int64_t index) const override {
    return rules_.sequence - key_.with("length").with(index).below(rules_.sequence / 2 + 1);
  }
  int64_t target_count(int64_t /*index*/) const override { return 0; }
  int64_t label(int64_t index) const override { return key_.with("label").with(index).below(classes_); }

 private:
  int64_t size_;
  TextRules rules_;
  int64_t classes_;
  RandomKey key_;
};

}  // namespace

std::unique_ptr<Dataset> labelled_samples(std::shared_ptr<const Examples> examples, const TextRules& rules) {
  return std::make_unique<LabelledSamples>(std::move(examples), rules);
}

std::unique_ptr<Dataset> synthetic_labelled_samples(int64_t samples, const TextRules& rules, int64_t classes,
                                                    RandomKey key) {
  return labelled_samples(std::make_shared<SyntheticLabelledExamples>(samples, rules, classes, key), rules);
}

std::optional<int64_t> only_label(const Examples& examples, Range range) {
  const int64_t first = examples.label(range.begin);
  for (int64_t index = range.begin + 1; index < range.end; ++index) {
    if (examples.label(index) != first) {
      return std::nullopt;
    }
  }
  return first;
}

}  // namespace braid::data
