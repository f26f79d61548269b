#include "data/chat/loss_mask.h"

#include <algorithm>

#include "data/chat/token_locator.h"

namespace braid::data::text {

size_t count_prompt_tokens(const Tokenizer& tokenizer, std::string_view text, std::span<const Token> tokens,
                           size_t prompt_bytes) {
  return TokenLocator(tokenizer, text, tokens).covering({prompt_bytes, text.size()}).begin;
}

struct ChatMaskBuilder::Answer {
  std::vector<Extent> extents;
  size_t bounds_begin = 0;  // Where the text of the messages before it ends.
  bool is_trained = false;
  bool is_continued = false;  // The next message is the assistant's too.
};

// The spans of one answer that count towards the loss.
struct ChatMaskBuilder::Target {
  std::vector<Extent> extents;
  bool needs_end = true;
};

ChatMaskBuilder::ChatMaskBuilder(const ChatRenderer& renderer, const Tokenizer& tokenizer)
    : renderer_(renderer), tokenizer_(tokenizer), format_(renderer, tokenizer) {
  find_inner_tokens();
}

// If a template has `generation` blocks, their output is the target, without any header that they include.
// Each block belongs to the answer that it overlaps, or else the one before it.
std::vector<ChatMaskBuilder::Target> ChatMaskBuilder::by_generation_blocks(
    const jinja::Rendering& full, const std::vector<Answer>& answers) const {
  std::vector<Target> targets(std::max<size_t>(1, answers.size()));
  size_t index = 0;
  for (Extent block : full.generated) {
    while (index + 1 < answers.size() && answers[index].extents.back().end <= block.begin &&
           answers[index + 1].bounds_begin <= block.begin &&
           answers[index + 1].extents.front().begin < block.end) {
      ++index;
    }
    if (index < answers.size()) {
      const Answer& answer = answers[index];
      for (size_t next = index + 1; next < answers.size() && answers[next].extents.front().begin < block.end;
           ++next) {
        if (answers[next].is_trained == answer.is_trained) {
          continue;
        }
        throw bad_input(
            "it joins messages of the assistant, of which only some are to be trained; put another role's "
            "between them");
      }
      if (!answer.is_trained) {
        continue;
      }
      const Extent before{block.begin, std::clamp(answer.extents.front().begin, block.begin, block.end)};
      if (block.begin >= answer.bounds_begin && format_.has_part_of_header(before.of(full.text))) {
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

// gpt-oss's <|end|> follows earlier answers, but also the reasoning within one.
void ChatMaskBuilder::find_inner_tokens() {
  const auto reasoning = jinja::Value::string("Reasoning");
  const ChatInput input = renderer_.input_for(
      {{{"user", "Question"},
        {"assistant", "Answer", {{"reasoning_content", reasoning}, {"thinking", reasoning}}}}});
  const auto rendering = renderer_.attempt(input, input.messages, false).value_or(jinja::Rendering());
  const std::vector<MessageRun> runs = runs_in(rendering, input)[1];
  if (runs.empty()) {
    return;
  }
  const auto traces = runs.front().traces;
  inner_tokens_ =
      tokenizer_.encode(Extent{traces.front().extent.begin, traces.back().extent.end}.of(rendering.text));
}

// The length of a prefix of the text that has more tokens than `max_tokens`.
size_t ChatMaskBuilder::bytes_for(std::string_view full, size_t tokens, size_t max_tokens) const {
  constexpr size_t spare_tokens = 64;
  if (tokens <= max_tokens + spare_tokens) {
    return full.size();
  }
  size_t bytes = character_start(full, full.size() / tokens * (max_tokens + spare_tokens));
  while (bytes < full.size() && tokenizer_.encode(full.substr(0, bytes)).size() < max_tokens + spare_tokens) {
    bytes = character_start(full, 2 * bytes + max_character_bytes);
  }
  return bytes;
}

bool ChatMaskBuilder::can_stop(Token token, std::optional<Token> end) const {
  if (token == end || std::ranges::binary_search(tokenizer_.specials().all, token)) {
    return true;
  }
  const std::string text = tokenizer_.decode({&token, 1}, true);
  return !format_.is_ended_by_next_turn && !text.empty() && leading_tag(text) == text;
}

bool ChatMaskBuilder::is_blank_token(Token token) const {
  return content_bytes_in(tokenizer_.decode({&token, 1}, true)) == 0;
}

// Counts what the template leaves out, and finds the answers that begin within `max_bytes`.
std::vector<ChatMaskBuilder::Answer> ChatMaskBuilder::find_answers(const Chat& chat, const ChatInput& input,
                                                                   const jinja::Rendering& full,
                                                                   size_t max_bytes,
                                                                   EncodedChat& result) const {
  std::vector<size_t> written(input.parts.size());
  for (const auto& [extent, origin] : full.traces) {
    written[origin] += content_bytes_in(extent.of(full.text));
  }
  std::vector<bool> is_shortened(chat.messages.size());
  std::vector<bool> has_text(chat.messages.size());
  for (size_t origin = 0; origin < input.parts.size(); ++origin) {
    const auto [message, content_bytes, is_content] = input.parts[origin];
    if (message == ChatInput::no_message || chat.messages[message].role != "assistant") {
      result.loses_context |= content_bytes > 0 && written[origin] == 0;
      continue;
    }
    if (written[origin] < content_bytes) {
      is_shortened[message] = true;
    }
    if (written[origin] > 0) {
      has_text[message] = true;
    }
  }

  const auto runs = runs_in(full, input);
  const AnswerFinder finder(renderer_, format_, chat, input, full);
  std::vector<Answer> answers;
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
    if (runs[index].empty() || runs[index].front().bounds.begin >= max_bytes) {
      continue;
    }
    const bool is_continued =
        index + 1 < chat.messages.size() && chat.messages[index + 1].role == "assistant";
    answers.push_back({.extents = finder.find(index, runs[index]),
                       .bounds_begin = runs[index].front().bounds.begin,
                       .is_trained = message.is_trained && !is_emptied,
                       .is_continued = is_continued});
  }
  std::ranges::sort(answers, {}, &Answer::bounds_begin);
  return answers;
}

std::vector<ChatMaskBuilder::Target> ChatMaskBuilder::targets_of(const jinja::Rendering& full,
                                                                 const std::vector<Answer>& answers) const {
  if (!full.generated.empty()) {
    return by_generation_blocks(full, answers);
  }
  std::vector<Target> targets;
  for (const Answer& answer : answers) {
    if (answer.is_trained && answer.extents.front().size() > 0) {
      targets.push_back({answer.extents, !answer.is_continued});
    }
  }
  return targets;
}

// `offset` is where the answer ends in the text. Its last token may reach beyond, as >< does between two
// tags.
void ChatMaskBuilder::add_end(Token end, std::string_view full, size_t offset, EncodedChat& result) const {
  const auto append = [&](const std::vector<Token>& tokens, bool is_trained) {
    result.tokens.insert(result.tokens.end(), tokens.begin(), tokens.end());
    result.loss_mask.resize(result.tokens.size(), is_trained ? 1 : 0);
  };
  const std::string last = tokenizer_.decode({&result.tokens.back(), 1}, true);
  size_t inside = std::min(last.size(), offset);
  while (inside > 0 && !full.substr(offset - inside).starts_with(last)) {
    --inside;
  }
  const bool is_split = inside > 0 && inside < last.size();
  if (is_split) {
    result.tokens.pop_back();
    append(tokenizer_.encode(last.substr(0, inside)), true);
  }
  append({end}, true);
  if (is_split) {
    append(tokenizer_.encode(last.substr(inside)), false);
  }
  result.stop_tokens.insert(end);
  ++result.added_ends;
}

// Some templates take quadratic time in the number of turns. For such a chat, only the prefix that survives
// truncation is rendered, with the last exchange, which a template may format differently.
EncodedChat ChatMaskBuilder::encode(const Chat& chat, std::optional<Token> end, size_t max_tokens) const {
  try {
    return encode_all_turns(chat, end, max_tokens);
  } catch (const jinja::TooManySteps&) {
    const auto is_user = [](const ChatMessage& message) { return message.role == "user"; };
    const auto last = std::find_if(chat.messages.rbegin(), chat.messages.rend(), is_user).base();
    for (ptrdiff_t count = 16; count < last - chat.messages.begin(); count *= 2) {
      Chat start{{chat.messages.begin(), std::find_if(chat.messages.begin() + count, last, is_user)},
                 chat.variables};
      if (encode_all_turns(start, end, 0).tokens.size() <= max_tokens) {
        continue;
      }
      start.messages.insert(start.messages.end(), std::prev(last), chat.messages.end());
      return encode_all_turns(start, end, max_tokens);
    }
    throw;
  }
}

EncodedChat ChatMaskBuilder::encode_all_turns(const Chat& chat, std::optional<Token> end,
                                              size_t max_tokens) const {
  const ChatInput input = renderer_.input_for(chat);
  const jinja::Rendering full = renderer_.render(input, input.messages, false);
  const std::vector<Token> tokens = tokenizer_.encode(full.text);
  const size_t max_bytes = bytes_for(full.text, tokens.size(), max_tokens);

  EncodedChat result;
  const auto copy_up_to = [&](size_t& from, size_t to, bool is_trained) {
    for (; from < to; ++from) {
      result.tokens.push_back(tokens[from]);
    }
    result.loss_mask.resize(result.tokens.size(), is_trained ? 1 : 0);
  };
  TokenLocator locator(tokenizer_, full.text, tokens);
  size_t copied = 0;
  for (const auto& [byte_spans, needs_end] :
       targets_of(full, find_answers(chat, input, full, max_bytes, result))) {
    bool has_trained_tokens = false;
    bool has_stopped = false;
    for (const Extent& byte_span : byte_spans) {
      if (byte_span.begin >= max_bytes) {
        break;
      }
      const Extent token_span = locator.covering(byte_span);
      copy_up_to(copied, token_span.begin, false);
      copy_up_to(copied, token_span.end, true);
      // A `generation` block may include the newline after the token that stops it.
      size_t content_end = token_span.end;
      while (content_end > token_span.begin + 1 && !can_stop(tokens[content_end - 1], end) &&
             is_blank_token(tokens[content_end - 1])) {
        --content_end;
      }
      if (content_end == token_span.begin) {
        continue;
      }
      has_trained_tokens = true;
      const Token last = tokens[content_end - 1];
      if (!can_stop(last, end)) {
        continue;
      }
      has_stopped = true;
      if (std::ranges::count(inner_tokens_, last) == 0) {
        result.stop_tokens.insert(last);
      }
    }
    if (has_trained_tokens && needs_end && !has_stopped && end) {
      add_end(*end, full.text, byte_spans.back().end, result);
    }
  }
  copy_up_to(copied, tokens.size(), false);
  return result;
}

}  // namespace braid::data::text
