// Finds the span of each answer (assistant turn) in a rendered chat, from which loss_mask.h builds the mask.
//
// The traces of a rendering show where the messages' own text went, and all between them is the template's.
// What remains is to divide that text between two turns. Rendering the chat up to an answer does not give a
// prefix of the whole, and would take quadratic time. So only the few messages around the answer are
// rendered: with the generation prompt to see where the answer starts, and with the answer to see how it
// ends.
#pragma once

#include "data/chat/renderer.h"

namespace braid::data::text {

/// The tag at the start of `text`, such as <|im_end|>. Empty if there is none.
std::string_view leading_tag(std::string_view text);

/// How a template frames a plain answer.
struct TurnFormat {
  TurnFormat(const ChatRenderer& renderer, const Tokenizer& tokenizer);

  /// The header's first tag, or else all of it.
  std::string_view header_start() const { return leading_tag(header).empty() ? header : leading_tag(header); }

  /// Whether the text has the header's start, or is its end.
  bool has_part_of_header(std::string_view text) const;

  std::string end_text;  ///< Of the tokenizer's end token.
  std::string header;    ///< The generation prompt, or without one, what comes before an answer.
  bool has_generation_prompt = false;
  std::string turn_end;  ///< The tag or the end token that follows an answer, unless it is the last.
  std::string trailer;   ///< What follows the last answer, and is no part of it.
  bool is_ended_by_next_turn = false;  ///< As in GLM, whose answers stop at <|user|>.
};

/// Consecutive traces that come from one message.
struct MessageRun {
  std::span<const jinja::Trace> traces;
  Extent bounds;  ///< From the end of the trace before them to the start of the one after.
  size_t previous_message = ChatInput::no_message;
};

/// The runs of each message. A message that the template left out has none.
std::vector<std::vector<MessageRun>> runs_in(const jinja::Rendering& rendering, const ChatInput& input);

class AnswerFinder {
 public:
  /// All the arguments must outlive it.
  AnswerFinder(const ChatRenderer& renderer, const TurnFormat& format, const Chat& chat,
               const ChatInput& input, const jinja::Rendering& full);

  /// From the end of the generation prompt through the end of the turn. The message must have a run.
  std::vector<Extent> find(size_t message, std::span<const MessageRun> runs) const;

 private:
  jinja::List context_of(size_t message) const;
  std::string prompt_after(const MessageRun& run, size_t message) const;
  std::string closing_of(size_t message, const jinja::Value& answer) const;
  size_t start_of(const MessageRun& run, std::string_view prompt) const;
  size_t end_of(const MessageRun& run, std::string_view closing) const;

  const ChatRenderer& renderer_;
  const TurnFormat& format_;
  const Chat& chat_;
  const ChatInput& input_;
  const jinja::Rendering& full_;
  std::vector<size_t> last_user_;  // Before each message, or else the first that is not a system's.
  size_t system_messages_ = 0;     // At the start.
};

}  // namespace braid::data::text
