// Tokenizes records: packing of documents, truncation, and the loss mask of each example. The tokens to mask
// in a chat or a prompt/completion record come from data/chat/loss_mask.h.
#pragma once

#include "data/corpus/cache_file.h"
#include "data/readers/records/preferences.h"

namespace braid::data {

/// Turns records into packed tokens or into examples, as the objective requires. Any number of threads may
/// use one at once.
class RecordEncoder {
 public:
  /// The recipe must have a tokenizer. Records that the objective cannot use, and a missing end token or chat
  /// template, are bad input. `subject` names the files in messages.
  RecordEncoder(RecordKind kind, const CorpusConfig& config, CorpusRequirements recipe, std::string subject);

  /// Adds the record to the batch, or only to its tally if it is skipped.
  void add(const DataRecord& record, TokenBatch& batch) const;
  /// The same for both sides of a pair, or neither. They are tokenized as TRL's DPO trainer does it.
  void add(const PreferencePair& pair, TokenBatch& batch) const;

  /// Whether its batches hold tokens, and mark the ends of documents.
  bool marks_documents() const { return is_packed_ && recipe_.finds_documents; }

  /// Everything that affects `add`, other than the tokenizer's fingerprint.
  std::vector<std::string> options() const;

  /// The source of the chat template, if the records are chats.
  const std::optional<std::string>& template_source() const { return template_source_; }

  /// Adds notes and warnings on the corpus's tally. If no example is left, that is bad input that says why.
  void report_on(Corpus& corpus) const;

 private:
  struct FittedExample;

  void check_objective() const;
  void open_template(const std::optional<std::string>& source);
  void count_record(const DataRecord& record, CorpusStats& tally) const;
  bool keep(std::span<const FittedExample> examples, TokenBatch& batch) const;
  FittedExample fit_causal(MaskedTokens example) const;
  std::vector<Token> encode_prompt(const DataRecord& side) const;
  std::vector<Token> encode_side(const DataRecord& side, CorpusStats& tally) const;
  std::vector<Token> framed(std::vector<Token> tokens) const;
  std::vector<Token> without_added_specials(std::vector<Token> tokens, CorpusStats& tally) const;
  MaskedTokens encode_text(const DataRecord& record, CorpusStats& tally) const;
  MaskedTokens encode_chat(const Chat& chat, CorpusStats& tally, bool& has_answer) const;
  FittedExample for_next_token(const DataRecord& record, CorpusStats& tally) const;
  FittedExample for_masked_tokens(const DataRecord& record, CorpusStats& tally) const;
  FittedExample for_source_to_target(const DataRecord& record, CorpusStats& tally) const;
  FittedExample with_specials(const std::string& text, bool is_trained, CorpusStats& tally) const;
  std::vector<std::string> template_warnings(const CorpusStats& tally) const;

  RecordKind kind_;
  bool is_packed_;
  Overlong overlong_;
  CorpusRequirements recipe_;
  std::string subject_;
  std::vector<Token> prefix_;  // Each of these three is empty where it is not used.
  std::vector<Token> suffix_;
  std::vector<Token> end_;
  std::optional<std::string> template_source_;
  std::optional<ChatTemplate> template_;
};

}  // namespace braid::data
