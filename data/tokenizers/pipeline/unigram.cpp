#include <algorithm>

#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

/// How much less an unknown character scores than the rarest token.
constexpr double unknown_penalty = 10;

// The last token of the best way to reach a byte of the word.
struct Arrival {
  double score = 0;
  size_t size = 0;
  Token id = 0;
};

class Unigram {
 public:
  Unigram(const JsonValue& entry, const Vocabulary& vocabulary)
      : vocabulary_(&vocabulary),
        unknown_(entry["unk_id"] ? token_id_from(entry["unk_id"]) : -1),
        falls_back_on_bytes_(entry["byte_fallback"].boolean_or(false)) {
    if (unknown_ >= vocabulary.size()) {
      throw entry["unk_id"].error(fmt::format("there are only {} tokens", vocabulary.size()));
    }
    const JsonValue vocab = entry["vocab"];
    std::vector<Trie::Entry> entries;
    for (Token id = 0; id < vocabulary.size(); ++id) {
      scores_.push_back(vocab.at(id).at(1).number());
      entries.push_back({vocabulary.text_of(id), id});
    }
    trie_ = Trie(std::move(entries));
    unknown_score_ = std::ranges::min(scores_) - unknown_penalty;
  }

  void operator()(std::string_view word, std::vector<Token>& ids) const {
    const std::vector<Arrival> best = best_arrivals(word);
    const auto start = std::ssize(ids);
    for (size_t end = word.size(); end > 0;) {
      size_t begin = end - best[end].size;
      if (best[end].id == unknown_) {
        while (begin > 0 && best[begin].id == unknown_) {
          begin -= best[begin].size;
        }
        const std::vector<Token> run = unknown_run(word.substr(begin, end - begin));
        ids.insert(ids.end(), run.rbegin(), run.rend());
      } else {
        ids.push_back(best[end].id);
      }
      end = begin;
    }
    std::reverse(ids.begin() + start, ids.end());
  }

 private:
  // Viterbi's search. Of equal scores the first found wins.
  std::vector<Arrival> best_arrivals(std::string_view word) const {
    std::vector<Arrival> best(word.size() + 1);
    for (size_t at = 0; at < word.size(); at += character_size(word[at])) {
      const auto offer = [&](size_t size, Token id, double score) {
        Arrival& arrival = best[at + size];
        const double total = best[at].score + score;
        if (arrival.size == 0 || total > arrival.score) {
          arrival = {total, size, id};
        }
      };
      bool is_known = false;
      trie_.each_prefix(word.substr(at), [&](size_t size, Token id) {
        offer(size, id, scores_[id]);
        is_known = is_known || size == character_size(word[at]);
      });
      if (!is_known) {
        offer(character_size(word[at]), unknown_, unknown_score_);
      }
    }
    return best;
  }

  std::vector<Token> unknown_run(std::string_view text) const {
    if (const std::optional<Token> id = vocabulary_->find(text)) {
      return {*id};
    }
    if (std::vector<Token> ids; falls_back_on_bytes_ && vocabulary_->spell_in_bytes(text, ids)) {
      return ids;
    }
    if (unknown_ < 0) {
      throw bad_input("the vocabulary lacks {}, and model.unk_id is null; set it", excerpt(text));
    }
    return {unknown_};
  }

  const Vocabulary* vocabulary_;
  Token unknown_;
  bool falls_back_on_bytes_;
  std::vector<double> scores_;
  double unknown_score_;
  Trie trie_;
};

}  // namespace

Model unigram_model(const JsonValue& entry, const Vocabulary& vocabulary) {
  return Unigram(entry, vocabulary);
}

}  // namespace braid::data::text
