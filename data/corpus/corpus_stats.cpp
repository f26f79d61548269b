#include "data/corpus/corpus_stats.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "data/tokenizers/characters/utf8.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(CorpusStats, records, cut, dropped, lost_target,
                                                had_no_target, had_own_frame, tied_pairs, empty_answers,
                                                answers, added_ends, shortened_answers, emptied_answers,
                                                lost_context, tokens, answer_tokens, largest_id, lengths,
                                                labels, stop_tokens, unused_fields)

void CorpusStats::add(const CorpusStats& other) {
  for (const auto count :
       {&CorpusStats::records, &CorpusStats::cut, &CorpusStats::dropped, &CorpusStats::lost_target,
        &CorpusStats::had_no_target, &CorpusStats::had_own_frame, &CorpusStats::tied_pairs,
        &CorpusStats::empty_answers, &CorpusStats::answers, &CorpusStats::added_ends,
        &CorpusStats::shortened_answers, &CorpusStats::emptied_answers, &CorpusStats::lost_context,
        &CorpusStats::tokens, &CorpusStats::answer_tokens}) {
    this->*count += other.*count;
  }
  largest_id = std::max(largest_id, other.largest_id);
  for (const auto& [length, count] : other.lengths) {
    lengths[length] += count;
  }
  for (const auto& [label, count] : other.labels) {
    labels[label] += count;
  }
  stop_tokens.insert(other.stop_tokens.begin(), other.stop_tokens.end());
  for (const std::string& name : other.unused_fields) {
    add_unused_field(name);
  }
}

void CorpusStats::add_unused_field(const std::string& name) {
  constexpr size_t max_fields = 40;
  constexpr size_t max_bytes = 80;
  if (unused_fields.size() == max_fields) {
    return;
  }
  unused_fields.insert(name.substr(0, text::character_start(name, max_bytes)));
}

int64_t CorpusStats::length_at(double share) const {
  double wanted = share * static_cast<double>(records);
  for (const auto& [length, count] : lengths) {
    wanted -= static_cast<double>(count);
    if (wanted <= 0) {
      return length;
    }
  }
  return 0;
}

std::string CorpusStats::describe(int64_t count, std::string_view noun, std::string_view outcome) const {
  return fmt::format("{} of {} {} {}", format_count(count), counted(records, noun),
                     count == 1 ? "was" : "were", outcome);
}

std::string CorpusStats::describe_unused_fields() const {
  return fmt::format("these fields are unused: {:?}", fmt::join(unused_fields, ", "));
}

std::string serialized(const CorpusStats& tally) {
  nlohmann::json members = tally;
  if (tally.labels.empty()) {
    members.erase("labels");
  }
  return members.dump();
}

CorpusStats tally_from(std::string_view text) { return nlohmann::json::parse(text); }

}  // namespace braid::data
