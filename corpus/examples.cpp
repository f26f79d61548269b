#include "corpus/examples.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "corpus/cache.h"
#include "support/units.h"

namespace braid {
namespace {

void append(MarkedTokens& example, std::span<const Token> tokens, bool is_answer) {
  example.tokens.insert(example.tokens.end(), tokens.begin(), tokens.end());
  example.is_answer.resize(example.tokens.size(), is_answer ? 1 : 0);
}

// Whether that took anything off.
template <class Value>
bool cut_to(std::vector<Value>& values, int64_t most) {
  if (std::ssize(values) <= most) return false;
  values.resize(most);
  return true;
}

bool has_next_token_target(const MarkedTokens& example) {
  const std::vector<uint8_t>& marks = example.is_answer;
  return marks.size() > 1 &&
         std::any_of(marks.begin() + 1, marks.end(), [](uint8_t mark) { return mark != 0; });
}

// A model stops only at a special token. Where the tokenizer knows none of a template's, an end is added.
MarkedTokens with_ends(const MarkedTokens& chat, const std::vector<Token>& specials,
                       const std::vector<Token>& end) {
  MarkedTokens ended;
  for (size_t at = 0; at < chat.tokens.size(); ++at) {
    const bool is_answer = chat.is_answer[at] != 0;
    append(ended, {&chat.tokens[at], 1}, is_answer);
    const bool is_last = is_answer && (at + 1 == chat.tokens.size() || chat.is_answer[at + 1] == 0);
    const auto stops = [&](Token token) {
      return std::ranges::binary_search(specials, token) || std::ranges::count(end, token) > 0;
    };
    // A `generation` block may take in the line end after the token.
    const bool has_stopped =
        stops(chat.tokens[at]) || (at > 0 && chat.is_answer[at - 1] != 0 && stops(chat.tokens[at - 1]));
    if (is_last && !has_stopped) append(ended, end, true);
  }
  return ended;
}

}  // namespace

// An example that fits the model.
struct RecordEncoder::Draft {
  MarkedTokens example;
  bool was_cut = false;
  bool had_target = false;
  bool lost_target = false;
};

RecordEncoder::RecordEncoder(RecordKind kind, const CorpusConfig& config, Recipe recipe, std::string subject)
    : kind_(kind),
      is_packed_(kind == RecordKind::document && config.pack),
      overlong_(config.overlong),
      recipe_(std::move(recipe)),
      subject_(std::move(subject)) {
  check_objective();
  if (kind == RecordKind::chat) {
    open_template(config.chat_template);
    if (const auto end = recipe_.end_token ? recipe_.end_token : recipe_.tokenizer->specials().end) {
      end_ = {*end};
    }
    return;
  }
  if (config.chat_template && kind == RecordKind::pair) {
    throw bad_input(
        R"(data.chat_template is set, but the records of {} are pairs; remove it, or write them as "messages")",
        subject_);
  }
  const SpecialTokens& specials = recipe_.tokenizer->specials();
  const bool is_framed = !is_packed_ && recipe_.objective != Objective::next_token;
  if (is_framed || recipe_.objective == Objective::next_token) prefix_ = specials.prefix;
  if (is_framed) suffix_ = specials.suffix;
  if (is_packed_ || recipe_.objective != Objective::masked_tokens) {
    end_ = {
        end_token_of(recipe_, kind == RecordKind::pair ? "after each completion" : "after each document")};
  }
  if (const int64_t frame = std::ssize(prefix_) + std::ssize(suffix_);
      is_framed && recipe_.sequence <= frame) {
    throw bad_input("model.sequence is {}, but the tokenizer puts {} tokens around each input; raise it",
                    recipe_.sequence, frame);
  }
}

void RecordEncoder::check_objective() const {
  if (recipe_.objective == Objective::masked_tokens && kind_ != RecordKind::document) {
    throw bad_input(
        "the records of {} are {}, but a model that predicts masked tokens learns from documents alone; set "
        "data.text_field to a field that holds text",
        subject_, kind_ == RecordKind::pair ? "pairs" : "chats");
  }
  if (recipe_.objective != Objective::source_to_target) return;
  if (kind_ == RecordKind::chat) {
    throw bad_input(
        "the records of {} are chats, but an encoder-decoder model learns from pairs or documents; set "
        "data.prompt_field and data.completion_field, or data.text_field",
        subject_);
  }
  if (kind_ == RecordKind::document && !is_packed_) {
    throw bad_input(
        "data.pack is false, but an encoder-decoder model needs the documents of {} packed; remove it",
        subject_);
  }
}

void RecordEncoder::open_template(const std::optional<std::string>& source) {
  const auto chosen = source ? source : recipe_.tokenizer->chat_template();
  if (!chosen) {
    throw bad_input(
        R"(the records of {} are chats, but no chat template came with the tokenizer; set data.chat_template = )"
        R"("chatml", or to a file that holds one)",
        subject_);
  }
  template_source_ = *chosen;
  template_.emplace(*chosen, source ? "data.chat_template" : "the tokenizer's chat template",
                    recipe_.tokenizer);
}

void RecordEncoder::add(const JsonRecord& record, TokenBatch& batch) const {
  Tally& tally = batch.tally;
  ++tally.records;
  if (is_packed_) {
    batch.add_tokens(prefix_);
    batch.add_tokens(recipe_.tokenizer->encode(record.text));
    batch.add_tokens(end_);
    return;
  }
  const Draft draft = recipe_.objective == Objective::next_token      ? for_next_token(record)
                      : recipe_.objective == Objective::masked_tokens ? for_masked_tokens(record)
                                                                      : for_source_to_target(record);
  if (!draft.had_target) {
    ++tally.had_no_target;
  } else if (draft.was_cut && overlong_ == Overlong::drop) {
    ++tally.dropped;
  } else if (draft.lost_target) {
    ++tally.lost_target;
  } else {
    if (draft.was_cut) ++tally.cut;
    batch.add_example(draft.example);
  }
}

RecordEncoder::Draft RecordEncoder::for_next_token(const JsonRecord& record) const {
  Draft draft;
  MarkedTokens& example = draft.example;
  if (!template_) {
    const bool is_pair = kind_ == RecordKind::pair;
    append(example, prefix_, !is_pair);
    if (is_pair) append(example, recipe_.tokenizer->encode(record.prompt), false);
    append(example, recipe_.tokenizer->encode(is_pair ? record.completion : record.text), true);
    append(example, end_, true);
  } else if (!record.messages.empty()) {
    example = with_ends(template_->encode(record.messages), recipe_.tokenizer->specials().all, end_);
  }
  draft.had_target = has_next_token_target(example);
  draft.was_cut = cut_to(example.tokens, recipe_.sequence + 1);
  cut_to(example.is_answer, recipe_.sequence + 1);
  draft.lost_target = !has_next_token_target(example);
  return draft;
}

RecordEncoder::Draft RecordEncoder::for_masked_tokens(const JsonRecord& record) const {
  Draft draft = framed(record.text, true);
  draft.had_target = draft.example.tokens.size() > prefix_.size() + suffix_.size();
  return draft;
}

RecordEncoder::Draft RecordEncoder::for_source_to_target(const JsonRecord& record) const {
  Draft draft = framed(record.prompt, false);
  draft.had_target = !draft.example.tokens.empty();  // A decoder cannot attend to nothing.
  std::vector<Token> answer = recipe_.tokenizer->encode(record.completion);
  answer.push_back(end_.front());
  if (cut_to(answer, recipe_.target_sequence)) draft.was_cut = true;
  draft.lost_target = answer.empty();
  append(draft.example, answer, true);
  return draft;
}

RecordEncoder::Draft RecordEncoder::framed(const std::string& text, bool is_answer) const {
  Draft draft;
  std::vector<Token> tokens = recipe_.tokenizer->encode(text);
  draft.was_cut = cut_to(tokens, recipe_.sequence - std::ssize(prefix_) - std::ssize(suffix_));
  append(draft.example, prefix_, false);
  append(draft.example, tokens, is_answer);
  append(draft.example, suffix_, false);
  return draft;
}

std::vector<std::string> RecordEncoder::options() const {
  std::vector<std::string> options = {
      fmt::format("records {} {} {} {}", static_cast<int>(kind_), prefix_, suffix_, end_)};
  if (is_packed_) return options;
  const bool has_own_target = recipe_.objective == Objective::source_to_target;
  options.push_back(fmt::format("examples {} {} {} {}", static_cast<int>(recipe_.objective), recipe_.sequence,
                                has_own_target ? recipe_.target_sequence : 0, static_cast<int>(overlong_)));
  if (!template_) return options;
  options.push_back(template_source_);
  for (const char* name : {"bos", "eos", "pad", "unk", "sep", "cls", "mask"}) {
    options.push_back(recipe_.tokenizer->special_text(std::string(name) + "_token").value_or(""));
  }
  return options;
}

std::vector<std::string> RecordEncoder::notes_on(const Entry& entry) const {
  const Tally& tally = entry.tally;
  std::string limit = fmt::format("model.sequence = {}", recipe_.sequence);
  if (recipe_.objective == Objective::source_to_target) {
    limit +=
        fmt::format(" for the source and model.target_sequence = {} for the target", recipe_.target_sequence);
  }
  const bool is_chat = kind_ == RecordKind::chat;
  std::vector<std::string> findings;
  const auto report = [&](int64_t count, const std::string& fate) {
    if (count == 0) return;
    findings.push_back(fmt::format("{} of {} examples {} {}", format_count(count),
                                   format_count(tally.records), count == 1 ? "was" : "were", fate));
  };
  report(tally.cut, "cut to fit " + limit);
  report(tally.dropped, "dropped as too long for " + limit);
  report(tally.lost_target, "left out, as no answer begins within " + limit);
  report(tally.had_no_target, is_chat ? R"(left out for having no message whose role is "assistant")"
                                      : "left out for being empty");

  if (!is_packed_ && !entry.examples) {
    const char* way_out = tally.dropped > 0       ? R"(raise the limit, or set data.overlong = "cut")"
                          : tally.lost_target > 0 ? "raise the limit"
                                                  : "check the records, and the names of their fields";
    throw bad_input("{}: no example is left: {}; {}", subject_, fmt::join(findings, ", and "), way_out);
  }
  for (std::string& finding : findings) finding = fmt::format("{}: {}", subject_, finding);
  return findings;
}

}  // namespace braid
