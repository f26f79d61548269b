// Statistics on a tokenized corpus. The members' names are stored in cache files.
#pragma once

#include <map>
#include <set>
#include <string>

#include "data/tokenizers/tokenizer.h"

namespace braid::data {

/// Counts what happened to a corpus's records. A preference pair is one record, as long as its longer side.
struct CorpusStats {
  int64_t records = 0;
  int64_t cut = 0;            ///< Truncated, and kept.
  int64_t dropped = 0;        ///< Dropped as too long.
  int64_t lost_target = 0;    ///< Skipped, as truncation left nothing to predict.
  int64_t had_no_target = 0;  ///< Skipped, as they never had anything to predict.
  int64_t had_own_frame = 0;  ///< Their text had the start or the end token that would have been added.
  int64_t tied_pairs = 0;     ///< Preference pairs that are kept, though both sides have the same tokens.

  int64_t empty_answers = 0;
  int64_t answers = 0;  ///< These five are as in `EncodedChat`.
  int64_t added_ends = 0;
  int64_t shortened_answers = 0;
  int64_t emptied_answers = 0;
  int64_t lost_context = 0;

  int64_t tokens = 0;  ///< Of the examples that are kept.
  int64_t answer_tokens = 0;
  int64_t largest_id = -1;
  std::map<int64_t, int64_t> lengths;   ///< How many records have each number of tokens, before truncation.
  std::map<int64_t, int64_t> labels;    ///< How many of a classifier's examples have each.
  std::set<Token> stop_tokens;          ///< The tokens that end an answer.
  std::set<std::string> unused_fields;  ///< Up to a few dozen.

  void add(const CorpusStats& other);
  void add_unused_field(const std::string& name);
  /// The quantile of the records' lengths, for a `share` from 0 to 1.
  int64_t length_at(double share) const;

  /// For notes: "3 of 100 examples were OUTCOME"
  std::string describe(int64_t count, std::string_view noun, std::string_view outcome) const;
  std::string describe_unused_fields() const;
};

std::string serialized(const CorpusStats& tally);
/// The inverse of `serialized`.
CorpusStats tally_from(std::string_view text);

}  // namespace braid::data
