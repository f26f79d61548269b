// Builds the loss mask for supervised fine-tuning (SFT): which tokens of a chat, or of a prompt/completion
// record, are trained on. The mask is `MaskedTokens::loss_mask`, and covers the assistant's turns or the
// completion. readers/records/encoder.h applies this to each record, and truncates the result.
#pragma once

#include "data/chat/answer_spans.h"

namespace braid::data::text {

/// For a prompt and its completion that were tokenized as one `text`: how many of the `tokens` are masked
/// out as the prompt's. A token that spans the boundary belongs to the completion.
size_t count_prompt_tokens(const Tokenizer& tokenizer, std::string_view text, std::span<const Token> tokens,
                           size_t prompt_bytes);

/// Tokenizes chats and builds their loss masks, in three steps: render the chat, find the span of each answer
/// in that text, and mark the tokens that cover those spans. Any number of threads may use one at once.
class ChatMaskBuilder {
 public:
  /// Both must outlive it.
  ChatMaskBuilder(const ChatRenderer& renderer, const Tokenizer& tokenizer);

  /// As `ChatTemplate::encode`.
  EncodedChat encode(const Chat& chat, std::optional<Token> end, size_t max_tokens) const;

 private:
  struct Answer;
  struct Target;

  void find_inner_tokens();
  EncodedChat encode_all_turns(const Chat& chat, std::optional<Token> end, size_t max_tokens) const;
  size_t bytes_for(std::string_view full, size_t tokens, size_t max_tokens) const;
  std::vector<Answer> find_answers(const Chat& chat, const ChatInput& input, const jinja::Rendering& full,
                                   size_t max_bytes, EncodedChat& result) const;
  std::vector<Target> targets_of(const jinja::Rendering& full, const std::vector<Answer>& answers) const;
  std::vector<Target> by_generation_blocks(const jinja::Rendering& full,
                                           const std::vector<Answer>& answers) const;
  bool can_stop(Token token, std::optional<Token> end) const;
  bool is_blank_token(Token token) const;
  void add_end(Token end, std::string_view full, size_t offset, EncodedChat& result) const;

  const ChatRenderer& renderer_;
  const Tokenizer& tokenizer_;
  TurnFormat format_;
  std::vector<Token> inner_tokens_;  // They occur inside an answer, so generation must not stop at them.
};

}  // namespace braid::data::text
