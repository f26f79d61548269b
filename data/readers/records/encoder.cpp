#include "data/readers/records/encoder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/chat/loss_mask.h"
#include "data/corpus/cache.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::data {
namespace {

void append(MaskedTokens& example, std::span<const Token> tokens, bool is_trained) {
  example.tokens.insert(example.tokens.end(), tokens.begin(), tokens.end());
  example.loss_mask.resize(example.tokens.size(), is_trained ? 1 : 0);
}

// Truncates, and returns whether anything was removed.
template <class Value>
bool cut_to(std::vector<Value>& values, int64_t most) {
  if (std::ssize(values) <= most) {
    return false;
  }
  values.resize(most);
  return true;
}

bool has_next_token_target(const MaskedTokens& example) {
  const std::vector<uint8_t>& marks = example.loss_mask;
  return marks.size() > 1 &&
         std::any_of(marks.begin() + 1, marks.end(), [](uint8_t mark) { return mark != 0; });
}

}  // namespace

// An example that fits the model.
struct RecordEncoder::FittedExample {
  MaskedTokens example;
  int64_t length = 0;  // Before truncation.
  bool was_cut = false;
  bool had_target = false;
  bool lost_target = false;
};

RecordEncoder::RecordEncoder(RecordKind kind, const CorpusConfig& config, CorpusRequirements recipe,
                             std::string subject)
    : kind_(kind),
      is_packed_(kind == RecordKind::document && config.pack),
      overlong_(config.overlong),
      recipe_(std::move(recipe)),
      subject_(std::move(subject)) {
  check_objective();
  if (kind == RecordKind::chat) {
    open_template(config.chat_template);
    // DPO scores a chat exactly as its template writes it.
    const auto end = recipe_.end_token ? recipe_.end_token : recipe_.tokenizer->specials().end;
    if (end && recipe_.objective != Objective::preference) {
      end_ = {*end};
    }
    return;
  }
  if (config.chat_template && kind == RecordKind::pair) {
    throw bad_input(
        "data.chat_template is set, but an encoder-decoder model learns from the pairs of {} as they are; "
        "remove it",
        subject_);
  }
  const SpecialTokens& specials = recipe_.tokenizer->specials();
  const bool adds_specials = !is_packed_ && recipe_.objective != Objective::next_token;
  if (adds_specials || recipe_.objective == Objective::next_token) {
    prefix_ = specials.prefix;
  }
  if (adds_specials) {
    suffix_ = specials.suffix;
  }
  if (is_packed_ || recipe_.objective != Objective::masked_tokens) {
    end_ = {
        end_token_of(recipe_, kind == RecordKind::pair ? "after each completion" : "after each document")};
  }
  if (const int64_t special_count = std::ssize(prefix_) + std::ssize(suffix_);
      adds_specials && recipe_.sequence <= special_count) {
    throw bad_input("model.sequence is {}, but the tokenizer puts {} tokens around each input; raise it",
                    recipe_.sequence, special_count);
  }
}

void RecordEncoder::check_objective() const {
  if (recipe_.objective == Objective::masked_tokens && kind_ != RecordKind::document) {
    throw bad_input(
        "the records of {} are {}, but a model that predicts masked tokens learns from documents alone; set "
        "data.text_field to a field that holds text",
        subject_, kind_ == RecordKind::pair ? "pairs" : "chats");
  }
  if (recipe_.objective != Objective::source_to_target) {
    return;
  }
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
  const bool is_own = source && source != "tokenizer";
  const auto chosen = is_own ? source : recipe_.tokenizer->chat_template();
  if (!chosen) {
    throw bad_input(
        R"(the records of {} are chats, but no chat template came with the tokenizer; set data.chat_template = )"
        R"("chatml", or to a file that holds one)",
        subject_);
  }
  template_source_ = *chosen;
  template_.emplace(*chosen, is_own ? "data.chat_template" : "the tokenizer's chat template",
                    recipe_.tokenizer, recipe_.date);
}

void RecordEncoder::count_record(const DataRecord& record, CorpusStats& tally) const {
  ++tally.records;
  if (!template_ && recipe_.objective != Objective::masked_tokens) {
    tally.stop_tokens.insert(end_.front());
  }
  for (const std::string& name : record.unused_fields) {
    tally.add_unused_field(name);
  }
}

void RecordEncoder::add(const DataRecord& record, TokenBatch& batch) const {
  CorpusStats& tally = batch.tally;
  count_record(record, tally);
  if (is_packed_) {
    const std::vector<Token> tokens = without_added_specials(recipe_.tokenizer->encode(record.text), tally);
    batch.add_tokens(prefix_);
    batch.add_tokens(tokens);
    batch.add_tokens(end_);
    if (marks_documents()) {
      batch.end_document();
    }
    ++tally.lengths[std::ssize(prefix_) + std::ssize(tokens) + std::ssize(end_)];
    return;
  }
  const FittedExample fitted = recipe_.objective == Objective::next_token ? for_next_token(record, tally)
                               : recipe_.objective == Objective::masked_tokens
                                   ? for_masked_tokens(record, tally)
                                   : for_source_to_target(record, tally);
  keep({&fitted, 1}, batch);
}

// Adds all of a record's examples or none, and returns which.
bool RecordEncoder::keep(std::span<const FittedExample> examples, TokenBatch& batch) const {
  CorpusStats& tally = batch.tally;
  const bool was_cut = std::ranges::any_of(examples, &FittedExample::was_cut);
  ++tally.lengths[std::ranges::max_element(examples, {}, &FittedExample::length)->length];
  if (!std::ranges::all_of(examples, &FittedExample::had_target)) {
    ++tally.had_no_target;
    return false;
  }
  if (was_cut && overlong_ == Overlong::drop) {
    ++tally.dropped;
    return false;
  }
  if (std::ranges::any_of(examples, &FittedExample::lost_target)) {
    ++tally.lost_target;
    return false;
  }
  tally.cut += was_cut ? 1 : 0;
  for (const FittedExample& fitted : examples) {
    batch.add_example(fitted.example);
    tally.tokens += std::ssize(fitted.example.tokens);
    tally.answer_tokens += std::ranges::count(fitted.example.loss_mask, 1);
  }
  return true;
}

// Both completions start where either side first departs from the prompt's own tokens, and run to the end.
void RecordEncoder::add(const PreferencePair& pair, TokenBatch& batch) const {
  CorpusStats& tally = batch.tally;
  count_record(pair.chosen, tally);
  const int64_t lost_before = tally.lost_context;
  const std::vector<Token> chosen = encode_side(pair.chosen, tally);
  const std::vector<Token> rejected = encode_side(pair.rejected, tally);
  tally.lost_context = std::min(tally.lost_context, lost_before + 1);

  const std::vector<Token> prompt = encode_prompt(pair.chosen);
  const size_t prompt_size =
      std::min(text::shared_start(prompt, chosen), text::shared_start(prompt, rejected));
  const auto fit = [&](const std::vector<Token>& tokens) {
    MaskedTokens example;
    append(example, tokens, true);
    std::fill_n(example.loss_mask.begin(), std::min(std::max<size_t>(1, prompt_size), tokens.size()), 0);
    return fit_causal(std::move(example));
  };
  const std::array sides = {fit(chosen), fit(rejected)};
  if (keep(sides, batch) && sides[0].example.tokens == sides[1].example.tokens) {
    ++tally.tied_pairs;
  }
}

std::vector<Token> RecordEncoder::encode_prompt(const DataRecord& side) const {
  if (!template_) {
    return framed(recipe_.tokenizer->encode(side.prompt));
  }
  Chat prompt = side.chat;
  std::erase_if(prompt.messages, [](const ChatMessage& message) { return message.is_trained; });
  return recipe_.tokenizer->encode(template_->render(prompt, /*add_generation_prompt=*/true));
}

std::vector<Token> RecordEncoder::encode_side(const DataRecord& side, CorpusStats& tally) const {
  if (template_) {
    bool has_answer = false;
    return encode_chat(side.chat, tally, has_answer).tokens;
  }
  std::vector<Token> tokens = recipe_.tokenizer->encode(side.prompt + side.completion);
  tally.empty_answers += side.completion.empty() ? 1 : 0;
  if (side.completion.empty() || tokens.empty() || tokens.back() != end_.front()) {
    tokens.push_back(end_.front());
  }
  return framed(std::move(tokens));
}

// A text that has the start token has been formatted already.
std::vector<Token> RecordEncoder::framed(std::vector<Token> tokens) const {
  if (tokens.empty() || tokens.front() != recipe_.tokenizer->specials().begin) {
    tokens.insert(tokens.begin(), prefix_.begin(), prefix_.end());
    tokens.insert(tokens.end(), suffix_.begin(), suffix_.end());
  }
  return tokens;
}

// A text may already have the tokens that are put around it.
std::vector<Token> RecordEncoder::without_added_specials(std::vector<Token> tokens,
                                                         CorpusStats& tally) const {
  const size_t size = tokens.size();
  const std::vector<Token>& end = end_.empty() ? suffix_ : end_;
  if (tokens.size() >= end.size() && std::equal(end.rbegin(), end.rend(), tokens.rbegin())) {
    tokens.resize(size - end.size());
  }
  if (text::shared_start(tokens, prefix_) == prefix_.size()) {
    tokens.erase(tokens.begin(), tokens.begin() + std::ssize(prefix_));
  }
  if (tokens.size() < size) {
    ++tally.had_own_frame;
  }
  return tokens;
}

// A prompt and its completion are tokenized as one text, as the model will see them. The loss mask then
// excludes the prompt.
MaskedTokens RecordEncoder::encode_text(const DataRecord& record, CorpusStats& tally) const {
  const bool is_pair = kind_ == RecordKind::pair;
  if (is_pair && record.completion.empty()) {
    ++tally.empty_answers;
  }
  const std::string text = is_pair ? record.prompt + record.completion : record.text;
  const std::vector<Token> all = recipe_.tokenizer->encode(text);
  size_t answer_start = 0;
  if (is_pair) {
    answer_start = text::count_prompt_tokens(*recipe_.tokenizer, text, all, record.prompt.size());
    if (text::shared_start(all, prefix_) < prefix_.size()) {
      answer_start += prefix_.size();
    }
  }
  MaskedTokens example;
  append(example, prefix_, true);
  append(example, without_added_specials(all, tally), true);
  std::fill_n(example.loss_mask.begin(), std::min(answer_start, example.loss_mask.size()), 0);
  append(example, end_, true);
  return example;
}

MaskedTokens RecordEncoder::encode_chat(const Chat& chat, CorpusStats& tally, bool& has_answer) const {
  if (chat.messages.empty() || !template_) {
    return {};
  }
  const EncodedChat encoded = template_->encode(
      chat, end_.empty() ? std::nullopt : std::optional(end_.front()), recipe_.sequence + 1);
  has_answer = encoded.answers > encoded.emptied_answers;
  tally.answers += encoded.answers;
  tally.shortened_answers += encoded.shortened_answers;
  tally.emptied_answers += encoded.emptied_answers;
  tally.added_ends += encoded.added_ends;
  for (const ChatMessage& message : chat.messages) {
    if (message.role == "assistant" && message.is_trained && message.content == "" &&
        message.fields.empty()) {
      ++tally.empty_answers;
    }
  }
  tally.lost_context += encoded.loses_context ? 1 : 0;
  tally.stop_tokens.insert(encoded.stop_tokens.begin(), encoded.stop_tokens.end());

  // Reasoning and calls that the template leaves out have been counted.
  constexpr std::array counted_fields = {"tool_calls", "reasoning_content", "reasoning", "thinking", "tools"};
  const auto note_unused = [&](const text::jinja::Members& fields, const char* place) {
    for (const auto& [name, value] : fields) {
      const bool is_known =
          std::ranges::count(counted_fields, name) > 0 || tally.unused_fields.contains(place + name);
      if (!is_known && !template_->mentions(name)) {
        tally.add_unused_field(place + name);
      }
    }
  };
  note_unused(chat.variables, "");
  for (const ChatMessage& message : chat.messages) {
    note_unused(message.fields, "messages.");
  }
  return {encoded.tokens, encoded.loss_mask};
}

RecordEncoder::FittedExample RecordEncoder::fit_causal(MaskedTokens example) const {
  FittedExample fitted{.length = std::ssize(example.tokens), .had_target = has_next_token_target(example)};
  fitted.was_cut = cut_to(example.tokens, recipe_.sequence + 1);
  cut_to(example.loss_mask, recipe_.sequence + 1);
  fitted.lost_target = !has_next_token_target(example);
  fitted.example = std::move(example);
  return fitted;
}

RecordEncoder::FittedExample RecordEncoder::for_next_token(const DataRecord& record,
                                                           CorpusStats& tally) const {
  bool has_answer = false;
  FittedExample fitted =
      fit_causal(template_ ? encode_chat(record.chat, tally, has_answer) : encode_text(record, tally));
  fitted.had_target = fitted.had_target || (has_answer && fitted.length > recipe_.sequence);
  return fitted;
}

RecordEncoder::FittedExample RecordEncoder::for_masked_tokens(const DataRecord& record,
                                                              CorpusStats& tally) const {
  FittedExample fitted = with_specials(record.text, true, tally);
  fitted.had_target = fitted.example.tokens.size() > prefix_.size() + suffix_.size();
  return fitted;
}

RecordEncoder::FittedExample RecordEncoder::for_source_to_target(const DataRecord& record,
                                                                 CorpusStats& tally) const {
  FittedExample fitted = with_specials(record.prompt, false, tally);
  fitted.had_target = !fitted.example.tokens.empty();  // A decoder cannot attend to nothing.
  std::vector<Token> answer = without_added_specials(recipe_.tokenizer->encode(record.completion), tally);
  answer.push_back(end_.front());
  fitted.length += std::ssize(answer);
  if (cut_to(answer, recipe_.target_sequence)) {
    fitted.was_cut = true;
  }
  fitted.lost_target = answer.empty();
  append(fitted.example, answer, true);
  return fitted;
}

RecordEncoder::FittedExample RecordEncoder::with_specials(const std::string& text, bool is_trained,
                                                          CorpusStats& tally) const {
  FittedExample fitted;
  std::vector<Token> tokens = without_added_specials(recipe_.tokenizer->encode(text), tally);
  fitted.length = std::ssize(prefix_) + std::ssize(tokens) + std::ssize(suffix_);
  fitted.was_cut = cut_to(tokens, recipe_.sequence - std::ssize(prefix_) - std::ssize(suffix_));
  append(fitted.example, prefix_, false);
  append(fitted.example, tokens, is_trained);
  append(fitted.example, suffix_, false);
  return fitted;
}

std::vector<std::string> RecordEncoder::options() const {
  std::vector<std::string> options = {
      fmt::format("records {} {} {} {}", static_cast<int>(kind_), prefix_, suffix_, end_)};
  if (is_packed_) {
    return options;
  }
  const bool has_own_target = recipe_.objective == Objective::source_to_target;
  options.push_back(fmt::format("examples {} {} {} {}", static_cast<int>(recipe_.objective), recipe_.sequence,
                                has_own_target ? recipe_.target_sequence : 0, static_cast<int>(overlong_)));
  if (!template_) {
    return options;
  }
  options.emplace_back(jinja_source(template_source_.value_or("")));
  if (template_->mentions("strftime_now")) {
    options.push_back(recipe_.date);
  }
  for (const char* name : {"bos", "eos", "pad", "unk", "sep", "cls", "mask"}) {
    options.push_back(recipe_.tokenizer->special_text(std::string(name) + "_token").value_or(""));
  }
  return options;
}

std::vector<std::string> RecordEncoder::template_warnings(const CorpusStats& tally) const {
  std::vector<std::string> warnings;
  const auto warn = [&](int64_t count, const char* what, int64_t total, const char* noun,
                        const char* outcome) {
    if (count == 0) {
      return;
    }
    warnings.push_back(fmt::format("the chat template leaves out {} {} of {}{}", what, format_count(count),
                                   counted(total, noun), outcome));
  };
  warn(tally.shortened_answers, "some of the text, reasoning or tool calls of", tally.answers, "answer", "");
  warn(tally.emptied_answers, "all of the text, reasoning and tool calls of", tally.answers, "answer",
       ", which are not trained on");
  warn(tally.lost_context, "the tools, or a message that is not an answer, in", tally.records, "chat", "");
  return warnings;
}

void RecordEncoder::report_on(Corpus& corpus) const {
  const CorpusStats& tally = corpus.tally;
  std::string limit = fmt::format("model.sequence = {}", recipe_.sequence);
  if (recipe_.objective == Objective::source_to_target) {
    limit +=
        fmt::format(" for the source and model.target_sequence = {} for the target", recipe_.target_sequence);
  }
  const bool is_preference = recipe_.objective == Objective::preference;
  const bool is_chat = kind_ == RecordKind::chat && !is_preference;
  const char* noun = is_preference ? "pair" : "example";
  std::vector<std::string> findings;
  const auto report = [&](int64_t count, const std::string& outcome) {
    if (count > 0) {
      findings.push_back(tally.describe(count, noun, outcome));
    }
  };
  report(tally.cut, "cut to fit " + limit);
  report(tally.dropped, "dropped as too long for " + limit);
  report(tally.lost_target, "left out, as no answer begins within " + limit);
  report(tally.had_no_target, is_chat
                                  ? R"(left out for having no message whose role is "assistant" to train on)"
                                  : "left out for being empty");
  report(tally.tied_pairs, "kept with the same tokens on both sides, which teaches nothing");

  const std::vector<std::string> warnings = template_warnings(tally);
  if (!is_packed_ && !corpus.examples) {
    findings.insert(findings.end(), warnings.begin(), warnings.end());
    const char* advice = tally.dropped > 0       ? R"(raise the limit, or set data.overlong = "cut")"
                         : tally.lost_target > 0 ? "raise the limit"
                                                 : "check the records, and the names of their fields";
    throw bad_input("{}: no {} is left: {}; {}", subject_, noun, fmt::join(findings, ", and "), advice);
  }
  if (tally.empty_answers > 0) {
    findings.push_back(
        fmt::format("{} empty, and trained as such",
                    counted(tally.empty_answers, "answer") + (tally.empty_answers == 1 ? " is" : " are")));
  }
  if (tally.added_ends > 0) {
    findings.push_back(
        fmt::format("the end token was added to {}, which the chat template ends with no special token",
                    counted(tally.added_ends, "answer")));
  }
  if (kind_ == RecordKind::pair && recipe_.objective != Objective::source_to_target &&
      recipe_.tokenizer->chat_template()) {
    findings.emplace_back(
        R"(pairs are trained without the model's chat template; data.chat_template = "tokenizer" makes them chats)");
  }
  if (!tally.unused_fields.empty()) {
    findings.push_back(tally.describe_unused_fields());
  }
  for (const std::string& finding : findings) {
    corpus.notes.push_back(fmt::format("{}: {}", subject_, finding));
  }
  for (const std::string& warning : warnings) {
    corpus.warnings.push_back(fmt::format("{}: {}; data.chat_template can name another", subject_, warning));
  }
}

}  // namespace braid::data
