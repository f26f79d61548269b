#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

struct WordPiece {
  Trie starts;
  Trie continuations;  ///< Without their prefix.
  Token unknown;
  size_t max_characters;

  // Greedy longest match. If that cannot cover the word, the entire word is unknown.
  void operator()(std::string_view word, std::vector<Token>& ids) const {
    if (word.size() > max_characters && count_characters(word) > max_characters) {
      return ids.push_back(unknown);
    }
    const size_t start = ids.size();
    for (size_t at = 0; at < word.size();) {
      size_t longest = 0;
      Token token = unknown;
      (at == 0 ? starts : continuations).each_prefix(word.substr(at), [&](size_t size, Token id) {
        longest = size;
        token = id;
      });
      if (longest == 0) {
        ids.resize(start);
      }
      ids.push_back(token);
      at += longest == 0 ? word.size() : longest;
    }
  }
};

}  // namespace

Model word_piece_model(const JsonValue& entry, const Vocabulary& vocabulary) {
  const std::optional<Token> unknown = vocabulary.find(entry["unk_token"].string());
  if (!unknown) {
    throw entry["unk_token"].error("the vocabulary lacks it");
  }
  const std::string prefix = entry["continuing_subword_prefix"].string_or("##");
  std::vector<Trie::Entry> starts;
  std::vector<Trie::Entry> continuations;
  for (Token id = 0; id < vocabulary.size(); ++id) {
    const std::string_view text = vocabulary.text_of(id);
    starts.push_back({text, id});
    if (text.starts_with(prefix)) {
      continuations.push_back({text.substr(prefix.size()), id});
    }
  }
  const JsonValue limit = entry["max_input_chars_per_word"];
  return WordPiece{Trie(std::move(starts)), Trie(std::move(continuations)), *unknown,
                   static_cast<size_t>(limit.integer_or(100, 0, INT32_MAX))};
}

}  // namespace braid::data::text
