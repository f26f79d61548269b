#include "data/tokenizers/vocabulary.h"

#include <algorithm>

#include "data/tokenizers/characters/utf8.h"

namespace braid::data::text {
namespace {

constexpr size_t max_unused_ids = 100'000;

std::vector<std::string> texts_by_id(const JsonValue& vocab) {
  std::vector<std::string> texts;
  if (vocab.is_list()) {
    for (size_t id = 0; id < vocab.size(); ++id) {
      texts.push_back(vocab.at(id).at(0).string());
    }
    return texts;
  }
  size_t count = 0;
  vocab.each_member([&](const std::string& /*token*/, const JsonValue& /*id*/) { ++count; });
  vocab.each_member([&](const std::string& token, const JsonValue& entry) {
    const size_t id = token_id_from(entry);
    if (id >= count + max_unused_ids) {
      throw entry.error(fmt::format("there are only {} tokens", count));
    }
    if (id >= texts.size()) {
      texts.resize(id + 1);
    }
    if (!texts[id].empty()) {
      throw entry.error(fmt::format("{} has that id too", excerpt(texts[id])));
    }
    texts[id] = token;
  });
  return texts;
}

}  // namespace

std::string byte_token(char byte) { return fmt::format("<0x{:02X}>", static_cast<unsigned char>(byte)); }

Vocabulary::Vocabulary(const JsonValue& vocab) : texts_(texts_by_id(vocab)) {
  if (texts_.empty()) {
    throw vocab.error("it must hold the tokens");
  }
  ids_.reserve(texts_.size());
  for (Token id = 0; id < size(); ++id) {
    if (!texts_[id].empty()) {
      ids_[texts_[id]] = id;
    }
    longest_ = std::max(longest_, texts_[id].size());
  }
  for (size_t byte = 0; byte < bytes_.size(); ++byte) {
    bytes_[byte] = find(byte_token(static_cast<char>(byte))).value_or(-1);
  }
}

bool Vocabulary::spell_in_bytes(std::string_view text, std::vector<Token>& ids) const {
  if (std::ranges::any_of(text, [&](unsigned char byte) { return bytes_[byte] < 0; })) {
    return false;
  }
  for (const unsigned char byte : text) {
    ids.push_back(bytes_[byte]);
  }
  return true;
}

}  // namespace braid::data::text
