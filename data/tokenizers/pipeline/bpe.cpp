#include <algorithm>
#include <atomic>
#include <utility>

#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

struct Merge {
  uint32_t rank;
  Token result;
};

// A word's symbols form a list, so that a merge takes constant time.
struct Link {
  uint32_t previous;
  uint32_t next;
};

struct Candidate {
  uint32_t rank;
  uint32_t left;
  Token result;

  friend auto operator<=>(const Candidate&, const Candidate&) = default;
};

constexpr Token merged_away = -1;
constexpr uint32_t no_symbol = UINT32_MAX;

uint64_t pair_key(Token left, Token right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

std::pair<std::string, std::string> halves_of(const JsonValue& merge) {
  if (merge.is_list() && merge.size() == 2) {
    return {merge.at(0).string(), merge.at(1).string()};
  }
  const std::string& text = merge.string();
  if (std::ranges::count(text, ' ') != 1) {
    throw merge.error("it must be two tokens with a space between them");
  }
  return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

class Bpe {
 public:
  Bpe(const JsonValue& entry, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        prefix_(entry["continuing_subword_prefix"].string_or("")),
        suffix_(entry["end_of_word_suffix"].string_or("")),
        unknown_(entry["unk_token"].string_or("")),
        fuses_unknown_(entry["fuse_unk"].boolean_or(false)),
        falls_back_on_bytes_(entry["byte_fallback"].boolean_or(false)),
        ignores_merges_(entry["ignore_merges"].boolean_or(false)),
        is_reached_(vocabulary.size()) {
    if (entry["dropout"] && entry["dropout"].number() != 0) {
      throw entry["dropout"].error(
          "BPE dropout is not supported, as a text must keep its ids; set it to null");
    }
    const JsonValue merges = entry["merges"];
    if (!merges) {
      throw merges.error("it must be a list");
    }
    merges_.reserve(merges.size());
    for (uint32_t rank = 0; rank < merges.size(); ++rank) {
      add_merge(merges.at(rank), rank);
    }
  }

  void encode(std::string_view word, std::vector<Token>& ids) const {
    const Token whole = word.size() <= vocabulary_.longest() ? vocabulary_.find(word).value_or(-1) : -1;
    if (whole >= 0 && (ignores_merges_ || is_reached_[whole].load(std::memory_order_relaxed))) {
      return ids.push_back(whole);
    }
    if (word.size() > INT32_MAX / 2) {
      throw bad_input("a word has {} bytes; split the text", word.size());
    }
    const size_t start = ids.size();
    spell(word, ids);
    merge(std::span(ids).subspan(start));
    ids.erase(std::remove(ids.begin() + static_cast<ptrdiff_t>(start), ids.end(), merged_away), ids.end());
    if (ids.size() == start + 1 && ids.back() == whole) {
      is_reached_[whole].store(true, std::memory_order_relaxed);
    }
  }

 private:
  void add_merge(const JsonValue& entry, uint32_t rank) {
    const auto id_of = [&](const std::string& token) {
      if (const std::optional<Token> id = vocabulary_.find(token)) {
        return *id;
      }
      throw entry.error(fmt::format("the vocabulary lacks {}", excerpt(token)));
    };
    const auto [left, right] = halves_of(entry);
    const uint64_t key = pair_key(id_of(left), id_of(right));
    merges_[key] = {rank, id_of(left + right.substr(std::min(prefix_.size(), right.size())))};
  }

  Token unknown_id(std::string_view character) const {
    if (const std::optional<Token> id = vocabulary_.find(unknown_)) {
      return *id;
    }
    throw bad_input("the vocabulary lacks both {} and the unk_token {}; add that token", excerpt(character),
                    excerpt(unknown_));
  }

  // One symbol for each character. Without an unknown token, the library drops those that it lacks.
  void spell(std::string_view word, std::vector<Token>& ids) const {
    Token unknown = -1;  // It waits for the next known character, so bytes overtake it as in the library.
    std::string affixed;
    for (size_t at = 0, size = 0; at < word.size(); at += size) {
      size = character_size(word[at]);
      std::string_view symbol = word.substr(at, size);
      if (!prefix_.empty() || !suffix_.empty()) {
        affixed.assign(at > 0 ? prefix_ : "").append(symbol).append(at + size == word.size() ? suffix_ : "");
        symbol = affixed;
      }
      if (const std::optional<Token> id = vocabulary_.find(symbol)) {
        if (unknown >= 0) {
          ids.push_back(std::exchange(unknown, -1));
        }
        ids.push_back(*id);
      } else if (!(falls_back_on_bytes_ && vocabulary_.spell_in_bytes(symbol, ids)) && !unknown_.empty()) {
        if (unknown >= 0 && !fuses_unknown_) {
          ids.push_back(unknown);
        }
        unknown = unknown_id(symbol);
      }
    }
    if (unknown >= 0) {
      ids.push_back(unknown);
    }
  }

  // Merges the pair of the lowest rank, leftmost first, until none is left.
  void merge(std::span<Token> symbols) const {
    if (symbols.size() < 2) {
      return;
    }
    std::vector<Link> links(symbols.size());
    for (uint32_t i = 0; i < links.size(); ++i) {
      links[i] = {i == 0 ? no_symbol : i - 1, i + 1};
    }
    links.back().next = no_symbol;

    const auto merge_at = [&](uint32_t left) -> const Merge* {
      if (left == no_symbol || symbols[left] == merged_away || links[left].next == no_symbol) {
        return nullptr;
      }
      const auto found = merges_.find(pair_key(symbols[left], symbols[links[left].next]));
      return found == merges_.end() ? nullptr : &found->second;
    };
    std::vector<Candidate> heap;
    heap.reserve(2 * symbols.size());
    const auto consider = [&](uint32_t left) {
      const Merge* found = merge_at(left);
      if (found == nullptr) {
        return;
      }
      heap.push_back({found->rank, left, found->result});
      std::ranges::push_heap(heap, std::greater{});
    };

    for (uint32_t i = 0; i < links.size(); ++i) {
      consider(i);
    }
    while (!heap.empty()) {
      std::ranges::pop_heap(heap, std::greater{});
      const auto [rank, left, result] = heap.back();
      heap.pop_back();
      if (const Merge* now = merge_at(left); now == nullptr || now->result != result) {
        continue;
      }
      const uint32_t right = links[left].next;
      symbols[left] = result;
      symbols[right] = merged_away;
      links[left].next = links[right].next;
      if (links[left].next != no_symbol) {
        links[links[left].next].previous = left;
      }
      consider(links[left].previous);
      consider(left);
    }
  }

  const Vocabulary& vocabulary_;
  std::string prefix_;
  std::string suffix_;
  std::string unknown_;
  bool fuses_unknown_;
  bool falls_back_on_bytes_;
  bool ignores_merges_;
  std::unordered_map<uint64_t, Merge> merges_;
  /// Whether a token's own text has been seen to merge into it. Most words are such, and then need no
  /// merging.
  mutable std::vector<std::atomic<bool>> is_reached_;
};

}  // namespace

Model bpe_model(const JsonValue& entry, const Vocabulary& vocabulary) {
  return [model = std::make_shared<const Bpe>(entry, vocabulary)](
             std::string_view word, std::vector<Token>& ids) { model->encode(word, ids); };
}

}  // namespace braid::data::text
