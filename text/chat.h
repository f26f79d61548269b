#pragma once

#include "text/tokenizer.h"

namespace braid {

struct ChatMessage {
  std::string role;
  std::string content;
};

/// Token ids, and for each whether it belongs to an answer.
struct MarkedTokens {
  std::vector<Token> tokens;
  std::vector<uint8_t> is_answer;
};

/// Writes a conversation out as a model expects it. Any number of threads may use one at once.
class ChatTemplate {
 public:
  /// `source` is a Jinja template as transformers has them, or "chatml". `subject` names it in messages. A
  /// construct that is not supported is bad input, by name.
  ChatTemplate(const std::string& source, std::string subject, std::shared_ptr<const Tokenizer> tokenizer);
  ~ChatTemplate();

  /// The text of the conversation, followed by the opening of an answer if `invites_answer`. One that the
  /// template refuses is bad input.
  std::string render(std::span<const ChatMessage> messages, bool invites_answer) const;
  /// The ids of that whole text. The answers are what the assistant says, with the token that ends its turn.
  MarkedTokens encode(std::span<const ChatMessage> messages) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

/// The template that `source` is, or that it names.
std::string_view jinja_source(std::string_view source);

}  // namespace braid
