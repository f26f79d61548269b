#include "data/tokenizers/added_tokens.h"

#include <algorithm>

#include "data/tokenizers/characters/unicode.h"

namespace braid::data::text {
namespace {

bool touches_word(std::string_view text, Extent extent) {
  return (extent.begin > 0 && is_word_character(previous_character(text, extent.begin))) ||
         (extent.end < text.size() && is_word_character(next_character(text, extent.end)));
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::vector<Trie::Entry> entries;
  for (const AddedToken& token : tokens_) {
    if (token.is_single_word) {
      require_unicode_tables();
    }
    entries.push_back({token.content, static_cast<int32_t>(entries.size())});
  }
  trie_ = Trie(std::move(entries));
}

void AddedTokenFinder::split(Piece piece, std::vector<Token>& ids, const PieceSink& between) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    const AddedToken* token = nullptr;
    trie_.each_prefix(text.substr(at), [&](size_t /*size*/, int32_t index) { token = &tokens_[index]; });
    if (token == nullptr) {
      ++at;
      continue;
    }
    const Extent found{at, at + token->content.size()};
    at = found.end;
    if (token->is_single_word && touches_word(text, found)) {
      continue;
    }

    Extent before{done, std::max(done, found.begin)};
    if (token->strips_left) {
      before.end = done + trim_end(before.of(text), is_space).size();
    }
    if (before.end > done) {
      between(piece.part(before));
    }
    ids.push_back(token->id.value_or(0));
    done = std::max(done, found.end);
    if (token->strips_right) {
      done = text.size() - trim_start(text.substr(done), is_space).size();
    }
  }
  if (done < text.size()) {
    between(piece.part({done, text.size()}));
  }
}

}  // namespace braid::data::text
