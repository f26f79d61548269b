#include "data/readers/records/labelled_encoder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/text.h"
#include "support/units.h"

namespace braid::data {
namespace {

TextFrame frame_for(bool has_pairs, const Tokenizer& tokenizer, const std::string& subject) {
  const SpecialTokens& specials = tokenizer.specials();
  if (!has_pairs) {
    return {.prefix = specials.prefix, .suffix = specials.suffix};
  }
  if (specials.pair) {
    return *specials.pair;
  }
  throw bad_input(
      "the records of {} are pairs of texts, but the tokenizer's post-processor has no template that holds "
      "the first and then the second; join them in one field, and name that in data.text_field",
      subject);
}

}  // namespace

LabelledTextEncoder::LabelledTextEncoder(bool has_pairs, Overlong overlong, CorpusRequirements recipe,
                                         std::string subject)
    : overlong_(overlong),
      recipe_(std::move(recipe)),
      subject_(std::move(subject)),
      frame_(frame_for(has_pairs, *recipe_.tokenizer, subject_)) {
  if (const int64_t least = frame_.size() + (has_pairs ? 2 : 1); recipe_.sequence < least) {
    throw bad_input(
        "model.sequence is {}, but with the tokenizer's special tokens {} takes at least {}; raise it",
        recipe_.sequence, has_pairs ? "a pair of texts" : "a text", least);
  }
}

void LabelledTextEncoder::add(const LabelledText& record, TokenBatch& batch) const {
  CorpusStats& tally = batch.tally;
  for (const std::string& name : record.unused_fields) {
    tally.add_unused_field(name);
  }
  std::vector<Token> first = recipe_.tokenizer->encode(record.text);
  std::vector<Token> second =
      record.text_pair ? recipe_.tokenizer->encode(*record.text_pair) : std::vector<Token>();
  const int64_t length = frame_.size() + std::ssize(first) + std::ssize(second);
  ++tally.records;
  ++tally.lengths[length];
  if (length == 0) {
    ++tally.had_no_target;
    return;
  }
  if (length > recipe_.sequence) {
    if (overlong_ == Overlong::drop) {
      ++tally.dropped;
      return;
    }
    ++tally.cut;
    truncate(first, second);
  }

  std::vector<Token> tokens;
  for (const std::span<const Token> part : std::initializer_list<std::span<const Token>>{
           frame_.prefix, first, frame_.separator, second, frame_.suffix}) {
    tokens.insert(tokens.end(), part.begin(), part.end());
  }
  batch.add_labelled_example(tokens, record.label);
  tally.tokens += std::ssize(tokens);
  ++tally.labels[record.label];
}

// transformers' "longest_first": the longer text is cut first, and keeps the odd token if both are cut.
void LabelledTextEncoder::truncate(std::vector<Token>& first, std::vector<Token>& second) const {
  const auto keep = [&](std::vector<Token>& tokens, int64_t count) {
    const int64_t excess = std::max<int64_t>(0, std::ssize(tokens) - count);
    const auto start = recipe_.tokenizer->truncates_left() ? tokens.begin() : tokens.end() - excess;
    tokens.erase(start, start + excess);
  };
  const bool is_first_longer = first.size() > second.size();
  std::vector<Token>& shorter = is_first_longer ? second : first;
  const int64_t room = recipe_.sequence - frame_.size();
  keep(shorter, room / 2);
  keep(is_first_longer ? first : second, room - std::ssize(shorter));
}

std::vector<std::string> LabelledTextEncoder::options() const {
  return {fmt::format("labelled {} {} {} {} {} {}", frame_.prefix, frame_.separator, frame_.suffix,
                      recipe_.sequence, static_cast<int>(overlong_), recipe_.tokenizer->truncates_left())};
}

void LabelledTextEncoder::report_on(Corpus& corpus) const {
  const CorpusStats& tally = corpus.tally;
  std::vector<std::string> findings;
  const auto report = [&](int64_t count, const std::string& outcome) {
    if (count > 0) {
      findings.push_back(tally.describe(count, "example", outcome));
    }
  };
  report(tally.cut, fmt::format("cut to fit model.sequence = {}", recipe_.sequence));
  report(tally.dropped, fmt::format("dropped as too long for model.sequence = {}", recipe_.sequence));
  report(tally.had_no_target, "left out for being empty");
  if (frame_.size() > 0 && tally.lengths.contains(frame_.size())) {
    report(tally.lengths.at(frame_.size()), "kept with no text");
  }
  if (!corpus.examples) {
    throw bad_input("{}: no example is left: {}; {}", subject_, fmt::join(findings, ", and "),
                    tally.dropped > 0 ? R"(raise the limit, or set data.overlong = "cut")"
                                      : "check the records, and the names of their fields");
  }
  if (const int64_t longest = tally.length_at(1); 2 * longest <= recipe_.sequence) {
    findings.push_back(
        fmt::format("the longest example has {}, but each is padded to model.sequence = {}, so a "
                    "lower value would be faster",
                    counted(longest, "token"), recipe_.sequence));
  }
  if (!tally.unused_fields.empty()) {
    findings.push_back(tally.describe_unused_fields());
  }
  for (const std::string& finding : findings) {
    corpus.notes.push_back(fmt::format("{}: {}", subject_, finding));
  }
}

}  // namespace braid::data
