#include "data/chat/answer_spans.h"

#include <algorithm>

namespace braid::data::text {
namespace {

constexpr size_t max_tag_bytes = 64;
constexpr std::string_view reasoning_start = "<think>";
constexpr std::string_view reasoning_end = "</think>";

bool is_blank(std::string_view text) { return trim_start(text, is_space).empty(); }

size_t leading_space(std::string_view text) { return text.size() - trim_start(text, is_space).size(); }

// The length of their common prefix, without any part of a character, or of a tag of `text`.
size_t shared_units(std::string_view text, std::string_view other) {
  const size_t length = character_start(text, shared_start(text, other));
  const size_t bracket = text.substr(0, length).rfind('<');
  const bool is_in_tag =
      bracket != std::string_view::npos && bracket + leading_tag(text.substr(bracket)).size() > length;
  return is_in_tag ? bracket : length;
}

// What the template wrote after the last text of a chat.
std::string_view tail_of(const jinja::Rendering& rendering) {
  return std::string_view(rendering.text)
      .substr(rendering.traces.empty() ? 0 : rendering.traces.back().extent.end);
}

// Without the empty ones at the end, which a template may write anywhere.
std::span<const jinja::Trace> up_to_last_text(std::span<const jinja::Trace> traces) {
  while (traces.size() > 1 && traces.back().extent.size() == 0) {
    traces = traces.first(traces.size() - 1);
  }
  return traces;
}

}  // namespace

std::string_view leading_tag(std::string_view text) {
  if (!text.starts_with('<')) {
    return {};
  }
  const size_t end = text.substr(0, max_tag_bytes).find_first_of("<>\n", 1);
  return end != std::string_view::npos && text[end] == '>' ? text.substr(0, end + 1) : std::string_view();
}

TurnFormat::TurnFormat(const ChatRenderer& renderer, const Tokenizer& tokenizer)
    : end_text(tokenizer.special_text("eos_token").value_or("")) {
  const ChatInput input =
      renderer.input_for({{{"user", "Question"}, {"assistant", "Answer"}, {"user", "Next"}}});
  const auto first = [&](int count, bool add_generation_prompt) {
    const jinja::List messages(input.messages.begin(), input.messages.begin() + count);
    return renderer.attempt(input, messages, add_generation_prompt).value_or(jinja::Rendering());
  };
  const jinja::Rendering asked = first(1, false);
  const jinja::Rendering prompted = first(1, true);
  const jinja::Rendering answered = first(2, false);
  const jinja::Rendering continued = first(3, false);
  const std::vector<MessageRun> runs = runs_in(continued, input)[1];
  if (runs.empty()) {
    return;
  }
  const MessageRun& run = runs.front();
  const std::string_view before =
      Extent{run.bounds.begin, run.traces.front().extent.begin}.of(continued.text);
  const std::string_view after = Extent{run.traces.back().extent.end, run.bounds.end}.of(continued.text);

  header = tail_of(prompted).substr(shared_units(tail_of(prompted), tail_of(asked)));
  has_generation_prompt = !header.empty();
  if (!has_generation_prompt) {
    header = before.substr(shared_units(before, tail_of(asked)));
  }
  if (is_blank(header)) {
    header.clear();
  }

  const std::string_view next = trim_start(after, is_space);
  turn_end = !end_text.empty() && next.starts_with(end_text) ? std::string_view(end_text) : leading_tag(next);
  const std::string_view closing = tail_of(answered);
  const size_t common = shared_units(closing, after);
  const std::string_view rest = closing.substr(common);
  if (!is_blank(closing.substr(0, common)) && trim_end(trim_start(rest, is_space), is_space) != end_text) {
    trailer = rest;
  }
  // Some templates always end with the generation prompt.
  const std::string_view prompt = tail_of(asked).substr(leading_tag(tail_of(asked)).size());
  if (!has_generation_prompt && !is_blank(prompt) && closing.ends_with(prompt) &&
      prompt.size() < closing.size()) {
    trailer = prompt;
  }
  is_ended_by_next_turn = is_blank(closing) && !turn_end.empty() && tokenizer.encode(turn_end).size() == 1;
}

bool TurnFormat::has_part_of_header(std::string_view text) const {
  if (text.find(header_start()) != std::string_view::npos) {
    return true;
  }
  return !is_blank(text) && trim_end(header, is_space).ends_with(trim_end(text, is_space));
}

std::vector<std::vector<MessageRun>> runs_in(const jinja::Rendering& rendering, const ChatInput& input) {
  std::vector<std::vector<MessageRun>> runs(input.messages.size());
  const std::span traces(rendering.traces);
  for (size_t begin = 0, end = 0; begin < traces.size(); begin = end) {
    const size_t message = input.message_of(traces[begin]);
    while (end < traces.size() && input.message_of(traces[end]) == message) {
      ++end;
    }
    if (message == ChatInput::no_message) {
      continue;
    }
    runs[message].push_back(
        {.traces = traces.subspan(begin, end - begin),
         .bounds = {begin > 0 ? traces[begin - 1].extent.end : 0,
                    end < traces.size() ? traces[end].extent.begin : rendering.text.size()},
         .previous_message = begin > 0 ? input.message_of(traces[begin - 1]) : ChatInput::no_message});
  }
  return runs;
}

AnswerFinder::AnswerFinder(const ChatRenderer& renderer, const TurnFormat& format, const Chat& chat,
                           const ChatInput& input, const jinja::Rendering& full)
    : renderer_(renderer), format_(format), chat_(chat), input_(input), full_(full) {
  const auto is_system = [](const ChatMessage& each) {
    return each.role == "system" || each.role == "developer";
  };
  system_messages_ = std::ranges::find_if_not(chat.messages, is_system) - chat.messages.begin();
  size_t user = system_messages_;
  for (size_t index = 0; index < chat.messages.size(); ++index) {
    last_user_.push_back(user);
    if (chat.messages[index].role == "user") {
      user = index;
    }
  }
}

// Gemma 4 writes the results of an answer's calls between those and the answer's words.
std::vector<Extent> AnswerFinder::find(size_t message, std::span<const MessageRun> runs) const {
  const auto has_words = [&](const MessageRun& run) {
    const jinja::Trace& first = run.traces.front();
    return input_.parts[first.origin].is_content && first.extent.size() > 0;
  };
  const auto later = std::ranges::find_if(runs.subspan(1), has_words);
  jinja::Members members = input_.messages[message].as_members();
  if (later != runs.end()) {
    members.emplace_back("content", jinja::Value::string(""));
  }

  const MessageRun& run = runs.front();
  const size_t begin = start_of(run, prompt_after(run, message));
  const size_t end = end_of(run, closing_of(message, jinja::Value::dict(members)));
  std::vector<Extent> extents{{begin, std::max(begin, end)}};
  if (later != runs.end()) {
    extents.push_back({later->traces.front().extent.begin, end_of(*later, format_.turn_end)});
  }
  return extents;
}

// The system's messages, the last of the user's, and all from the assistant's last one since.
jinja::List AnswerFinder::context_of(size_t message) const {
  jinja::List context(input_.messages.begin(),
                      input_.messages.begin() + static_cast<ptrdiff_t>(system_messages_));
  const size_t user = last_user_[message];
  if (user == message) {
    return context;
  }
  size_t first = message - 1;
  while (first > user && chat_.messages[first].role != "assistant") {
    --first;
  }
  if (first > user) {
    context.push_back(input_.messages[user]);
  }
  for (size_t index = first; index < message; ++index) {
    context.push_back(input_.messages[index]);
  }
  return context;
}

// The template's text from the start of the run's bounds to the end of the generation prompt.
std::string AnswerFinder::prompt_after(const MessageRun& run, size_t message) const {
  const auto is_comparable = [&](const std::optional<jinja::Rendering>& prompt) {
    if (!prompt) {
      return false;
    }
    return (prompt->traces.empty() ? ChatInput::no_message : input_.message_of(prompt->traces.back())) ==
           run.previous_message;
  };
  std::optional<jinja::Rendering> prompt = renderer_.attempt(input_, context_of(message), true);
  if (!is_comparable(prompt)) {
    const auto first = input_.messages.begin();
    prompt = renderer_.attempt(input_, {first, first + static_cast<ptrdiff_t>(message)}, true);
  }
  if (!prompt || !is_comparable(prompt)) {
    return std::string(Extent{run.bounds.begin, run.traces.front().extent.begin}.of(full_.text));
  }
  return std::string(tail_of(*prompt)) + (format_.has_generation_prompt ? "" : format_.header);
}

// The template's text after the answer's own, when nothing follows the answer.
std::string AnswerFinder::closing_of(size_t message, const jinja::Value& answer) const {
  std::optional<jinja::Rendering> answered;
  if (message + 1 < input_.messages.size()) {
    jinja::List messages = context_of(message);
    messages.push_back(answer);
    answered = renderer_.attempt(input_, std::move(messages), false);
    if (!answered) {
      return format_.turn_end;
    }
  }
  const jinja::Rendering& rendering = answered ? *answered : full_;
  const auto is_of_answer = [&](const jinja::Trace& trace) { return input_.message_of(trace) == message; };
  const auto first = std::ranges::find_if(rendering.traces, is_of_answer);
  if (first == rendering.traces.end()) {
    return format_.turn_end;
  }
  const auto traces = up_to_last_text({first, std::find_if_not(first, rendering.traces.end(), is_of_answer)});
  std::string_view closing = std::string_view(rendering.text).substr(traces.back().extent.end);
  if (closing.ends_with(format_.trailer)) {
    closing.remove_suffix(format_.trailer.size());
  }
  return std::string(closing);
}

size_t AnswerFinder::start_of(const MessageRun& run, std::string_view prompt) const {
  size_t start = run.bounds.begin;
  const size_t first_text = run.traces.front().extent.begin;
  const auto text_from = [&](size_t offset) { return Extent{offset, run.bounds.end}.of(full_.text); };
  size_t matched = shared_units(text_from(start), prompt);

  // The turn before may end differently when it is not the last.
  const std::string_view header = format_.header;
  const std::string_view opening = format_.header_start();
  const size_t found = Extent{start, first_text}.of(full_.text).rfind(opening);
  if (matched < prompt.size() && !opening.empty() && found != std::string_view::npos && found >= matched) {
    start += found;
    prompt = header;
    matched = shared_units(text_from(start), prompt);
  }

  // A prompt that closes the reasoning block ends where this answer's does.
  const size_t closed = prompt.find(reasoning_end, matched);
  const size_t also_closed =
      closed != std::string_view::npos ? text_from(start).find(reasoning_end, matched) : closed;
  if (also_closed != std::string_view::npos) {
    start += also_closed;
    prompt.remove_prefix(closed);
    return start + shared_units(text_from(start), prompt);
  }

  if (matched < prompt.size()) {
    // The prompt opens a reasoning block, but this answer has none, or opens it in another way.
    if (prompt.substr(matched).starts_with(reasoning_start) &&
        text_from(start + matched).starts_with(reasoning_end)) {
      return start + matched + reasoning_end.size();
    }
    if (prompt.substr(0, matched).ends_with(reasoning_start)) {
      matched -= reasoning_start.size();
    }
    const size_t block = prompt.substr(0, matched).rfind("\n<");
    if (block != std::string_view::npos && prompt.ends_with(header) &&
        block >= prompt.size() - header.size() + opening.size()) {
      matched = block + 1;
    }
    return std::min(start + matched, first_text);
  }
  start += matched;
  if (!prompt.ends_with(header) && text_from(start).starts_with(header) &&
      start + header.size() <= first_text) {
    start += header.size();
  }
  // White space that continues the prompt's would be in one token with it.
  const bool ends_with_space = trim_end(prompt, is_space).size() < prompt.size();
  const auto has_text = [](const jinja::Trace& trace) { return trace.extent.size() > 0; };
  const auto text = std::ranges::find_if(run.traces, has_text);
  if (!ends_with_space || text == run.traces.end() || text->extent.begin < start) {
    return start;
  }
  return start + leading_space(Extent{start, text->extent.begin}.of(full_.text));
}

size_t AnswerFinder::end_of(const MessageRun& run, std::string_view closing) const {
  // The last trace may be in the next turn, whose header can have the name of the tool that was called.
  const auto text_after = [&](const jinja::Trace& trace) {
    return Extent{trace.extent.end, run.bounds.end}.of(full_.text);
  };
  const jinja::Trace* last = nullptr;
  size_t best = 0;
  for (const jinja::Trace& trace : up_to_last_text(run.traces)) {
    if (const size_t shared = shared_start(text_after(trace), closing); shared >= best) {
      best = shared;
      last = &trace;
    }
  }
  const std::string_view after = text_after(*last);
  size_t length = shared_units(after, closing);

  // A turn that is not the last may end with another token.
  const std::string& turn_end = format_.turn_end;
  const bool has_ended = trim_end(after.substr(0, length), is_space).ends_with(turn_end);
  const size_t next = length + leading_space(after.substr(length));
  if (format_.is_ended_by_next_turn) {
    const size_t tag = leading_tag(after.substr(next)).size();
    return last->extent.end + (tag > 0 ? next + tag : length);
  }
  if (length < closing.size() && !has_ended && after.substr(next).starts_with(turn_end)) {
    length = next + turn_end.size();
  }

  // What follows the last tag or end token only separates the turns.
  size_t end = 0;
  for (size_t at = 0; at < length; ++at) {
    const std::string_view rest = after.substr(at, length - at);
    const bool is_end = !format_.end_text.empty() && rest.starts_with(format_.end_text);
    if (const size_t size = is_end ? format_.end_text.size() : leading_tag(rest).size(); size > 0) {
      end = at + size;
    }
  }
  if (end == 0) {
    end = trim_end(after.substr(0, length), is_space).size();
  }
  return last->extent.end + (end > 0 ? end : length);
}

}  // namespace braid::data::text
