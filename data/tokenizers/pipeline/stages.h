// The stages of a tokenizer.json, each made from its part of the file. A kind that is not supported is bad
// input. They take and give valid UTF-8, and any number of threads may call one at once.
#pragma once

#include "data/tokenizers/added_tokens.h"
#include "data/tokenizers/vocabulary.h"

namespace braid::data::text {

using Normalizer = std::function<std::string(std::string_view text)>;
/// Hands the words of a piece to `sink` in order. None is empty.
using PreTokenizer = std::function<void(Piece piece, const PieceSink& sink)>;
/// Appends the ids of a word.
using Model = std::function<void(std::string_view word, std::vector<Token>& ids)>;
using Decoder = std::function<std::string(std::vector<std::string> tokens)>;

/// These three take null for none.
Normalizer normalizer_from(const JsonValue& entry);
PreTokenizer pre_tokenizer_from(const JsonValue& entry);
Decoder decoder_from(const JsonValue& entry);

/// SentencePiece's table of replacements, in Base64.
Normalizer precompiled_normalizer(const JsonValue& table);

/// The vocabulary must outlive the model.
Model bpe_model(const JsonValue& entry, const Vocabulary& vocabulary);
Model word_piece_model(const JsonValue& entry, const Vocabulary& vocabulary);
Model unigram_model(const JsonValue& entry, const Vocabulary& vocabulary);

/// The steps of a stage in order, with each Sequence replaced by the list under its `key`.
std::vector<JsonValue> steps_of(const JsonValue& entry, std::string_view key);

/// The character that stands for each byte in GPT-2's vocabulary.
const std::array<char32_t, 256>& byte_alphabet();

/// What Metaspace's pre-tokenizer and decoder share.
struct Metaspace {
  enum class Prepend { always, first, never };

  explicit Metaspace(const JsonValue& entry);

  std::string replacement;
  Prepend prepend;
  bool splits;
};

}  // namespace braid::data::text
