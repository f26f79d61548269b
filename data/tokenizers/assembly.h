// Assembles a tokenizer from a core, which each file format provides, and the added and special tokens.
#pragma once

#include "data/tokenizers/new_tokens.h"
#include "data/tokenizers/settings.h"

namespace braid::data::text {

/// Encodes the text between added tokens.
class TokenizerCore {
 public:
  virtual ~TokenizerCore() = default;

  virtual std::string normalize(std::string_view text) const = 0;
  /// Appends the ids of normalized text.
  virtual void encode(Piece piece, std::vector<Token>& ids) const = 0;
  /// Joins the texts of tokens, added ones among them.
  virtual std::string decode(std::vector<std::string> tokens) const = 0;

  virtual Token size() const = 0;
  virtual std::optional<Token> find(std::string_view token) const = 0;
  /// Of an id below `size`. Empty if none has it.
  virtual std::string_view text_of(Token id) const = 0;
};

struct TokenizerParts {
  std::unique_ptr<const TokenizerCore> core;
  std::vector<AddedToken> added;
  NewTokens new_tokens;  ///< They come after all that the files have.
  std::vector<Token> prefix;
  std::vector<Token> suffix;
  std::optional<TextFrame> pair = TextFrame();
  /// What `Tokenizer::files` gives: the file, and the keys of tokenizer_config.json that make transformers
  /// read it.
  std::string file_name;
  std::string file;
  std::map<std::string, std::string> config;
};

/// `subject` starts the messages of errors that the tokenizer throws later.
std::shared_ptr<const Tokenizer> assemble(TokenizerParts parts, const TokenizerSettings& settings,
                                          std::string subject);

/// From the content of a tokenizer.json.
TokenizerParts parts_from_tokenizer_json(std::string file);

/// From the content of a SentencePiece model, whose special tokens it names in `settings`. It is bad input in
/// a build without the library.
TokenizerParts parts_from_sentence_piece(std::string file, TokenizerSettings& settings);

/// The tokenizer.json that equals GPT-2's pair of files, or BERT's one. They name the special tokens that
/// transformers' classes would in `settings`.
std::string convert_merges(std::string_view vocab_json, std::string_view merges_txt,
                           TokenizerSettings& settings);
std::string convert_word_list(std::string_view vocab_txt, TokenizerSettings& settings);

}  // namespace braid::data::text
