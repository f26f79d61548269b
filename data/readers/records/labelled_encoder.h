// Tokenizes labelled texts for a classifier, as transformers' tokenizers do with `truncation=True`.
#pragma once

#include "data/corpus/cache_file.h"
#include "data/readers/records/labelled_texts.h"

namespace braid::data {

/// Any number of threads may use one at once.
class LabelledTextEncoder {
 public:
  /// The recipe must have a tokenizer. A sequence with no room for the texts is bad input. `subject` names
  /// the files in messages.
  LabelledTextEncoder(bool has_pairs, Overlong overlong, CorpusRequirements recipe, std::string subject);

  /// Adds the record to the batch, or only to its tally if it is skipped.
  void add(const LabelledText& record, TokenBatch& batch) const;

  /// Everything that affects `add`, other than the tokenizer's fingerprint.
  std::vector<std::string> options() const;

  /// Adds notes on the corpus's tally. If no example is left, that is bad input that says why.
  void report_on(Corpus& corpus) const;

 private:
  void truncate(std::vector<Token>& first, std::vector<Token>& second) const;

  Overlong overlong_;
  CorpusRequirements recipe_;
  std::string subject_;
  TextFrame frame_;
};

}  // namespace braid::data
