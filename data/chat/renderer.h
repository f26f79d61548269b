// Renders a chat in the form that its template accepts, and traces where each part of it is written.
#pragma once

#include "data/chat/chat.h"
#include "data/chat/jinja/interpreter.h"

namespace braid::data::text {

/// A chat as a template's variables. Each value that holds text has an origin, which is its index in `parts`.
struct ChatInput {
  static constexpr size_t no_message = SIZE_MAX;

  /// A message's content, its reasoning or one of its calls; or the tools.
  struct Part {
    size_t message = no_message;
    size_t content_bytes = 0;  ///< The bytes that the template must write for it to be complete.
    bool is_content = false;
  };

  size_t message_of(const jinja::Trace& trace) const { return parts[trace.origin].message; }

  jinja::List messages;
  jinja::Members variables;
  std::vector<Part> parts;
};

/// The bytes other than white space and the tags around reasoning, which templates write in their own ways.
size_t content_bytes_in(std::string_view text);

class ChatRenderer {
 public:
  ChatRenderer(std::string_view source, const Tokenizer& tokenizer, const std::string& date);

  ChatInput input_for(const Chat& chat) const;
  /// `messages` are those of the input, or some of them.
  jinja::Rendering render(const ChatInput& input, jinja::List messages, bool add_generation_prompt) const;
  /// Empty where `render` would throw.
  std::optional<jinja::Rendering> attempt(const ChatInput& input, jinja::List messages,
                                          bool add_generation_prompt) const;

  const std::string& source() const { return source_; }

 private:
  // The data's forms of a message mean the same, but each template takes only some of them.
  struct Needs {
    bool content_parts = false;
    bool null_content = true;  // Otherwise null becomes an empty string.
    bool string_arguments = false;
    bool object_arguments = false;
  };

  void find_needs();
  jinja::Value content_of(const ChatMessage& message, jinja::Origin origin) const;
  jinja::Value in_needed_form(const jinja::Value& call) const;
  void require_known_role(const std::string& role, size_t index) const;

  std::string source_;
  jinja::Block program_;
  jinja::Members constants_;
  Needs needs_;
};

}  // namespace braid::data::text
