// Chats, and the chat templates that turn them into tokens. The loss mask is built in loss_mask.h.
#pragma once

#include <set>

#include "data/chat/jinja/value.h"
#include "data/tokenizers/tokenizer.h"

namespace braid::data {

struct ChatMessage {
  std::string role;
  std::optional<std::string> content;  ///< A message that calls tools may have none.
  text::jinja::Members fields;         ///< The rest, such as `tool_calls`, `reasoning_content` and `name`.
  bool is_trained = true;              ///< Used only for the assistant's messages.
};

/// All of its text must be valid UTF-8.
struct Chat {
  std::vector<ChatMessage> messages;
  text::jinja::Members variables;  ///< What else the template sees, such as `tools`.
};

/// Token ids with their loss mask: `loss_mask` is 1 for the tokens that are trained on.
struct MaskedTokens {
  std::vector<Token> tokens;
  std::vector<uint8_t> loss_mask;
};

struct EncodedChat : MaskedTokens {
  int64_t answers = 0;            ///< The assistant turns to train on.
  int64_t shortened_answers = 0;  ///< The template omits some of their text, reasoning or calls.
  int64_t emptied_answers = 0;    ///< The template omits all of those, so they are masked out.
  int64_t added_ends = 0;         ///< Answers without a stop token, which got the end token.
  bool loses_context = false;     ///< The template omits the tools, or another role's message.
  std::set<Token> stop_tokens;    ///< The tokens that end the trained answers.
};

/// Formats a conversation as a model expects it, like transformers' `apply_chat_template`. Any number of
/// threads may use one at once.
class ChatTemplate {
 public:
  /// `source` is a Jinja template as transformers has them, or "chatml". `subject` names it in messages. A
  /// construct that is not supported is bad input, by name. The template's `strftime_now` always sees
  /// midnight on `date`.
  ChatTemplate(const std::string& source, std::string subject, std::shared_ptr<const Tokenizer> tokenizer,
               const std::string& date);
  ~ChatTemplate();

  /// The text of the conversation, followed by the generation prompt if `add_generation_prompt`. One that the
  /// template refuses is bad input, and so is a role that it does not know.
  std::string render(const Chat& chat, bool add_generation_prompt) const;

  /// The ids of the rendered text, with their loss mask. An answer runs from the end of the generation prompt
  /// through the token that ends its turn. If it has no such token, `end` is added. The mask is valid for the
  /// first `max_tokens`.
  EncodedChat encode(const Chat& chat, std::optional<Token> end, int64_t max_tokens = INT32_MAX) const;

  /// The token that ends a plain answer, if there is one.
  std::set<Token> usual_stop_tokens() const;

  /// Whether its source has that word, and so may use a field or a function of that name.
  bool mentions(std::string_view name) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

/// The template that `source` is, or that it names.
std::string_view jinja_source(std::string_view source);

/// In the local time zone, such as "2025-12-31".
std::string todays_date();

}  // namespace braid::data
