#include "data/corpus/tally.h"

#include <nlohmann/json.hpp>

#include "data/tokenizers/characters/utf8.h"

namespace braid::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tally, records, cut, dropped, lost_target, had_no_target, had_own_frame,
                                   empty_answers, answers, added_ends, shortened_answers, emptied_answers,
                                   lost_context, tokens, answer_tokens, largest_id, lengths, stop_tokens,
                                   unused_fields)

void Tally::add(const Tally& other) {
  for (const auto count :
       {&Tally::records, &Tally::cut, &Tally::dropped, &Tally::lost_target, &Tally::had_no_target,
        &Tally::had_own_frame, &Tally::empty_answers, &Tally::answers, &Tally::added_ends,
        &Tally::shortened_answers, &Tally::emptied_answers, &Tally::lost_context, &Tally::tokens,
        &Tally::answer_tokens}) {
    this->*count += other.*count;
  }
  largest_id = std::max(largest_id, other.largest_id);
  for (const auto& [length, count] : other.lengths) {
    lengths[length] += count;
  }
  stop_tokens.insert(other.stop_tokens.begin(), other.stop_tokens.end());
  for (const std::string& name : other.unused_fields) {
    add_unused_field(name);
  }
}

void Tally::add_unused_field(const std::string& name) {
  constexpr size_t max_fields = 40;
  constexpr size_t max_bytes = 80;
  if (unused_fields.size() == max_fields) {
    return;
  }
  unused_fields.insert(name.substr(0, text::character_start(name, max_bytes)));
}

int64_t Tally::length_at(double share) const {
  double wanted = share * static_cast<double>(records);
  for (const auto& [length, count] : lengths) {
    wanted -= static_cast<double>(count);
    if (wanted <= 0) {
      return length;
    }
  }
  return 0;
}

std::string serialized(const Tally& tally) { return nlohmann::json(tally).dump(); }

Tally tally_from(std::string_view text) { return nlohmann::json::parse(text); }

}  // namespace braid::data
