#pragma once

#include "corpus/entry.h"
#include "corpus/records.h"

namespace braid {

/// Turns records into packed tokens or into examples, as the objective has them. Any number of threads may
/// use one at once.
class RecordEncoder {
 public:
  /// The recipe must have a tokenizer. Records that the objective cannot use, and a missing end token or chat
  /// template, are bad input. `subject` names the files in messages.
  RecordEncoder(RecordKind kind, const CorpusConfig& config, Recipe recipe, std::string subject);

  /// Adds the record to the batch, or only to its tally if it is kept out.
  void add(const JsonRecord& record, TokenBatch& batch) const;

  /// All that decides what `add` does, other than the tokenizer's fingerprint.
  std::vector<std::string> options() const;

  /// What the user should know of an entry. One in which no example is left is bad input that says why.
  std::vector<std::string> notes_on(const Entry& entry) const;

 private:
  struct Draft;

  void check_objective() const;
  void open_template(const std::optional<std::string>& source);
  Draft for_next_token(const JsonRecord& record) const;
  Draft for_masked_tokens(const JsonRecord& record) const;
  Draft for_source_to_target(const JsonRecord& record) const;
  Draft framed(const std::string& text, bool is_answer) const;

  RecordKind kind_;
  bool is_packed_;
  Overlong overlong_;
  Recipe recipe_;
  std::string subject_;
  std::vector<Token> prefix_;  // Each of these three is empty where it is not used.
  std::vector<Token> suffix_;
  std::vector<Token> end_;
  std::string template_source_;
  std::optional<ChatTemplate> template_;
};

}  // namespace braid
