#include "data/chat/chat.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>

#include "data/chat/answer_spans.h"
#include "data/chat/token_locator.h"
#include "data/tokenizers/input_checks.h"

namespace braid {
namespace {

using text::Extent;

constexpr size_t most_source_bytes = 1 << 20;

// Calls and their results are in the tags that Hermes and Qwen use.
constexpr std::string_view chatml = R"(
{%- if tools %}
  {{- '<|im_start|>system\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}
    {{- '<think>\n' + message.reasoning_content + '\n</think>\n' }}
  {%- endif %}
  {{- message.content if message.content is string }}
  {%- for call in message.tool_calls or [] %}
    {%- set call = call.function or call %}
    {{- '\n' if message.content or not loop.first }}
    {{- '<tool_call>\n' + {'name': call.name, 'arguments': call.arguments or {}} | tojson + '\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
{%- endif %})";

struct FoundAnswer {
  std::vector<Extent> extents;
  size_t room_begin = 0;  // Where the text of the messages before it ends.
  bool is_marked = false;
  bool is_continued = false;  // The next message is the assistant's too.
};

// What is trained of an answer.
struct Target {
  std::vector<Extent> extents;
  bool needs_end = true;
};

// What a template's own `generation` blocks write counts instead, less any header that they take in. Each
// goes with the answer that it overlaps, or else the one before it.
std::vector<Target> by_generation_blocks(const text::jinja::Rendering& whole,
                                         const std::vector<FoundAnswer>& answers,
                                         const text::TurnFormat& format) {
  std::vector<Target> targets(std::max<size_t>(1, answers.size()));
  size_t index = 0;
  for (Extent block : whole.generated) {
    while (index + 1 < answers.size() && answers[index].extents.back().end <= block.begin &&
           answers[index + 1].room_begin <= block.begin &&
           answers[index + 1].extents.front().begin < block.end) {
      ++index;
    }
    if (index < answers.size()) {
      const FoundAnswer& answer = answers[index];
      for (size_t next = index + 1; next < answers.size() && answers[next].extents.front().begin < block.end;
           ++next) {
        if (answers[next].is_marked == answer.is_marked) {
          continue;
        }
        throw bad_input(
            "it joins messages of the assistant, of which only some are to be trained; put another role's "
            "between them");
      }
      if (!answer.is_marked) {
        continue;
      }
      const Extent before{block.begin, std::clamp(answer.extents.front().begin, block.begin, block.end)};
      if (block.begin >= answer.room_begin && format.has_part_of_header(before.of(whole.text))) {
        block.begin = before.end;
      }
    }
    std::vector<Extent>& extents = targets[index].extents;
    if (!extents.empty() && extents.back().end == block.begin) {
      extents.back().end = block.end;
    } else if (block.size() > 0) {
      extents.push_back(block);
    }
  }
  return targets;
}

}  // namespace

struct ChatTemplate::Parts {
  Parts(std::string_view source, std::string name, std::shared_ptr<const Tokenizer> its_tokenizer,
        const std::string& date)
      : subject(std::move(name)),
        tokenizer(std::move(its_tokenizer)),
        renderer(source, *tokenizer, date),
        format(renderer, *tokenizer) {
    find_inner_tokens();
  }

  // gpt-oss's <|end|> follows earlier answers, but also the reasoning within one.
  void find_inner_tokens() {
    const auto reasoning = text::jinja::Value::string("Reasoning");
    const text::ChatInput input = renderer.input_for(
        {{{"user", "Question"},
          {"assistant", "Answer", {{"reasoning_content", reasoning}, {"thinking", reasoning}}}}});
    const auto rendering = renderer.attempt(input, input.messages, false).value_or(text::jinja::Rendering());
    const std::vector<text::MessageRun> runs = text::runs_in(rendering, input)[1];
    if (runs.empty()) {
      return;
    }
    const auto traces = runs.front().traces;
    inner_tokens =
        tokenizer->encode(Extent{traces.front().extent.begin, traces.back().extent.end}.of(rendering.text));
  }

  // The length of a start of the text that has more than `most_tokens`.
  size_t bytes_for(std::string_view whole, size_t tokens, size_t most_tokens) const {
    constexpr size_t spare_tokens = 64;
    if (tokens <= most_tokens + spare_tokens) {
      return whole.size();
    }
    size_t bytes = text::character_start(whole, whole.size() / tokens * (most_tokens + spare_tokens));
    while (bytes < whole.size() &&
           tokenizer->encode(whole.substr(0, bytes)).size() < most_tokens + spare_tokens) {
      bytes = text::character_start(whole, 2 * bytes + text::most_character_bytes);
    }
    return bytes;
  }

  bool can_stop(Token token, std::optional<Token> end) const {
    if (token == end || std::ranges::binary_search(tokenizer->specials().all, token)) {
      return true;
    }
    const std::string text = tokenizer->decode({&token, 1}, true);
    return !format.is_ended_by_next_turn && !text.empty() && text::leading_tag(text) == text;
  }

  bool is_space(Token token) const { return text::solid_bytes_in(tokenizer->decode({&token, 1}, true)) == 0; }

  // Counts what the template leaves out, and finds the answers that begin within `most_bytes`.
  std::vector<FoundAnswer> find_answers(const Chat& chat, const text::ChatInput& input,
                                        const text::jinja::Rendering& whole, size_t most_bytes,
                                        EncodedChat& result) const {
    std::vector<size_t> written(input.parts.size());
    for (const auto& [extent, origin] : whole.traces) {
      written[origin] += text::solid_bytes_in(extent.of(whole.text));
    }
    std::vector<bool> is_shortened(chat.messages.size());
    std::vector<bool> has_text(chat.messages.size());
    for (size_t origin = 0; origin < input.parts.size(); ++origin) {
      const auto [message, solid_bytes, is_content] = input.parts[origin];
      if (message == text::ChatInput::no_message || chat.messages[message].role != "assistant") {
        result.loses_context |= solid_bytes > 0 && written[origin] == 0;
        continue;
      }
      if (written[origin] < solid_bytes) {
        is_shortened[message] = true;
      }
      if (written[origin] > 0) {
        has_text[message] = true;
      }
    }

    const auto runs = text::runs_in(whole, input);
    const text::AnswerFinder finder(renderer, format, chat, input, whole);
    std::vector<FoundAnswer> answers;
    for (size_t index = 0; index < chat.messages.size(); ++index) {
      const ChatMessage& message = chat.messages[index];
      if (message.role != "assistant") {
        continue;
      }
      const bool is_emptied = is_shortened[index] && !has_text[index];
      if (message.is_trained) {
        ++result.answers;
        result.shortened_answers += is_shortened[index] && !is_emptied ? 1 : 0;
        result.emptied_answers += is_emptied ? 1 : 0;
      }
      if (runs[index].empty() || runs[index].front().room.begin >= most_bytes) {
        continue;
      }
      const bool is_continued =
          index + 1 < chat.messages.size() && chat.messages[index + 1].role == "assistant";
      answers.push_back({finder.find(index, runs[index]), runs[index].front().room.begin,
                         message.is_trained && !is_emptied, is_continued});
    }
    std::ranges::sort(answers, {}, &FoundAnswer::room_begin);
    return answers;
  }

  std::vector<Target> targets_of(const text::jinja::Rendering& whole,
                                 const std::vector<FoundAnswer>& answers) const {
    if (!whole.generated.empty()) {
      return by_generation_blocks(whole, answers, format);
    }
    std::vector<Target> targets;
    for (const FoundAnswer& answer : answers) {
      if (answer.is_marked && answer.extents.front().size() > 0) {
        targets.push_back({answer.extents, !answer.is_continued});
      }
    }
    return targets;
  }

  // `offset` is where the answer ends in the text. Its last token may reach beyond, as >< does between two
  // tags.
  void add_end(Token end, std::string_view whole, size_t offset, EncodedChat& result) const {
    const auto append = [&](const std::vector<Token>& tokens, bool is_answer) {
      result.tokens.insert(result.tokens.end(), tokens.begin(), tokens.end());
      result.is_answer.resize(result.tokens.size(), is_answer ? 1 : 0);
    };
    const std::string last = tokenizer->decode({&result.tokens.back(), 1}, true);
    size_t inside = std::min(last.size(), offset);
    while (inside > 0 && !whole.substr(offset - inside).starts_with(last)) {
      --inside;
    }
    const bool is_split = inside > 0 && inside < last.size();
    if (is_split) {
      result.tokens.pop_back();
      append(tokenizer->encode(last.substr(0, inside)), true);
    }
    append({end}, true);
    if (is_split) {
      append(tokenizer->encode(last.substr(inside)), false);
    }
    result.stop_tokens.insert(end);
    ++result.added_ends;
  }

  // Some templates take time with the square of the turns. Of such a chat, only the start that is kept is
  // rendered, and its last exchange, as a template may write earlier turns unlike that.
  EncodedChat encode_any_length(const Chat& chat, std::optional<Token> end, size_t most_tokens) const {
    try {
      return encode(chat, end, most_tokens);
    } catch (const text::jinja::TooManySteps&) {
      const auto is_user = [](const ChatMessage& message) { return message.role == "user"; };
      const auto last = std::find_if(chat.messages.rbegin(), chat.messages.rend(), is_user).base();
      for (ptrdiff_t count = 16; count < last - chat.messages.begin(); count *= 2) {
        Chat start{{chat.messages.begin(), std::find_if(chat.messages.begin() + count, last, is_user)},
                   chat.variables};
        if (encode(start, end, 0).tokens.size() <= most_tokens) {
          continue;
        }
        start.messages.insert(start.messages.end(), std::prev(last), chat.messages.end());
        return encode(start, end, most_tokens);
      }
      throw;
    }
  }

  EncodedChat encode(const Chat& chat, std::optional<Token> end, size_t most_tokens) const {
    const text::ChatInput input = renderer.input_for(chat);
    const text::jinja::Rendering whole = renderer.render(input, input.messages, false);
    const std::vector<Token> tokens = tokenizer->encode(whole.text);
    const size_t most_bytes = bytes_for(whole.text, tokens.size(), most_tokens);

    EncodedChat result;
    const auto copy_up_to = [&](size_t& from, size_t to, bool is_answer) {
      for (; from < to; ++from) {
        result.tokens.push_back(tokens[from]);
      }
      result.is_answer.resize(result.tokens.size(), is_answer ? 1 : 0);
    };
    text::TokenPlaces places(*tokenizer, whole.text, tokens);
    size_t copied = 0;
    for (const auto& [stretches, needs_end] :
         targets_of(whole, find_answers(chat, input, whole, most_bytes, result))) {
      bool is_marked = false;
      bool has_stopped = false;
      for (const Extent& stretch : stretches) {
        if (stretch.begin >= most_bytes) {
          break;
        }
        const Extent marked = places.covering(stretch);
        copy_up_to(copied, marked.begin, false);
        copy_up_to(copied, marked.end, true);
        // A `generation` block may take in the line end after the token that stops it.
        size_t solid = marked.end;
        while (solid > marked.begin + 1 && !can_stop(tokens[solid - 1], end) && is_space(tokens[solid - 1])) {
          --solid;
        }
        if (solid == marked.begin) {
          continue;
        }
        is_marked = true;
        const Token last = tokens[solid - 1];
        if (!can_stop(last, end)) {
          continue;
        }
        has_stopped = true;
        if (std::ranges::count(inner_tokens, last) == 0) {
          result.stop_tokens.insert(last);
        }
      }
      if (is_marked && needs_end && !has_stopped && end) {
        add_end(*end, whole.text, stretches.back().end, result);
      }
    }
    copy_up_to(copied, tokens.size(), false);
    return result;
  }

  std::string subject;
  std::shared_ptr<const Tokenizer> tokenizer;
  text::ChatRenderer renderer;
  text::TurnFormat format;
  std::vector<Token> inner_tokens;
};

ChatTemplate::ChatTemplate(const std::string& source, std::string subject,
                           std::shared_ptr<const Tokenizer> tokenizer, const std::string& date) {
  parts_ = text::with_subject(subject, [&] {
    if (source.size() > most_source_bytes) {
      throw bad_input("it has {} bytes, but a chat template may have {}; name the template's own file",
                      source.size(), most_source_bytes);
    }
    text::require_utf8(source, "it");
    return std::make_unique<const Parts>(jinja_source(source), subject, std::move(tokenizer), date);
  });
}

ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const Chat& chat, bool invites_answer) const {
  return text::with_subject(parts_->subject, [&] {
    const text::ChatInput input = parts_->renderer.input_for(chat);
    return parts_->renderer.render(input, input.messages, invites_answer).text;
  });
}

EncodedChat ChatTemplate::encode(const Chat& chat, std::optional<Token> end, int64_t most_tokens) const {
  return text::with_subject(parts_->subject,
                            [&] { return parts_->encode_any_length(chat, end, most_tokens); });
}

std::set<Token> ChatTemplate::usual_stop_tokens() const {
  return encode({{{"user", "Question"}, {"assistant", "Answer"}, {"user", "Next"}, {"assistant", "Last"}}},
                {})
      .stop_tokens;
}

bool ChatTemplate::mentions(std::string_view name) const {
  const std::string_view source = parts_->renderer.source();
  const auto is_in_word = [&](size_t at) {
    return at < source.size() &&
           (std::isalnum(static_cast<unsigned char>(source[at])) != 0 || source[at] == '_');
  };
  for (size_t at = source.find(name); at != std::string_view::npos; at = source.find(name, at + 1)) {
    if (!is_in_word(at - 1) && !is_in_word(at + name.size())) {
      return true;
    }
  }
  return false;
}

std::string_view jinja_source(std::string_view source) {
  return source == "chatml" ? chatml.substr(1) : source;
}

std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm day{};
  ::localtime_r(&now, &day);
  return fmt::format("{:%F}", day);
}

}  // namespace braid
