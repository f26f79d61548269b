// Turns a prompt into a model's text: a continuation, an answer, or predictions for the masks.
#pragma once

#include "cli/saved_model/commands.h"
#include "cli/saved_model/predictor.h"
#include "data/datasets/task.h"

namespace braid::cli {

/// How a model reads and writes text.
struct TextConventions {
  std::shared_ptr<const data::Tokenizer> tokenizer;
  std::vector<int64_t> stop_tokens;
  std::optional<int64_t> mask_token;
  std::optional<std::string> chat_template;  ///< Its source. If it is set, the prompt is a user's message.
  std::string date;                          ///< For the template.
};

class Generator {
 public:
  /// Encodes the prompt. One that the model cannot take is bad input, so this comes before any weight is
  /// read. `config` is completed.
  Generator(const models::ModelConfig& config, TextConventions conventions, SampleOptions options);

  /// The most tokens that the prompt and the output can have together.
  int64_t max_length() const { return std::ssize(prompt_) + options_.tokens; }

  /// Prints the model's text.
  void run(Predictor& predictor) const;

 private:
  const data::SpecialTokens& specials() const { return conventions_.tokenizer->specials(); }
  Tokens encode(Tokens prefix, std::string_view text, const Tokens& suffix) const;
  Tokens text_to_continue() const;
  Tokens source_text() const;
  Tokens masked_text() const;

  at::Tensor known_logits(const at::Tensor& logits) const;
  void generate(Predictor& predictor, Tokens tokens, size_t first_shown) const;
  void fill_masks(const Predictor& predictor) const;

  models::ModelConfig config_;
  Task task_;
  TextConventions conventions_;
  SampleOptions options_;
  Tokens prompt_;
};

}  // namespace braid::cli
