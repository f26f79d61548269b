// A job's data, opened.
#pragma once

#include "data/corpus/corpus_stats.h"
#include "data/datasets/data_config.h"
#include "data/datasets/mix.h"
#include "data/tokenizers/tokenizer.h"
#include "support/generation.h"

namespace braid::data {

/// What is known of a training corpus's files.
struct SourceSummary {
  std::string checksum;  ///< If its fingerprint covers only a part of them.
  int64_t modified = 0;  ///< The latest, in Unix seconds.
  /// They have something that version 1 of the readers made other samples of.
  bool depends_on_readers = false;
  std::string schema;  ///< These three are as in `Corpus`.
  std::optional<std::string> chat_template;
  CorpusStats tally;
};

/// Which of the job's corpora some validation data belongs to.
struct SourceName {
  int64_t number = 1;  ///< In the mix, from 1.
  std::string files;   ///< Such as "held-out.jsonl and the rest", or "synthetic".
};

struct JobData {
  Mix train;
  std::vector<std::unique_ptr<Dataset>> validation;  ///< One for each corpus that has any.
  std::vector<SourceName> validation_names;
  std::shared_ptr<const Tokenizer> tokenizer;  ///< If the job has one, and its data needs it.
  std::vector<SourceSummary> summaries;
  FileLists file_lists;
  std::vector<std::string> notes;  ///< For the user.
  std::vector<std::string> warnings;

  /// Tells the validation data from other data: "" if there is none.
  std::string describe_validation() const;
};

/// Tokenizes whatever is not in the cache yet. Each rank also reads its `share` of the first gibi-token of
/// token files, so that an id outside the vocabulary is found before training starts; one beyond that is
/// found when its sample is loaded. The first share shows its progress. Patterns keep to the `pinned` files.
JobData open_data(const DatasetsConfig& config, Share share, const FileLists& pinned = {});

/// The same for a job that is only evaluated. It opens the validation data alone, or the training data if the
/// job has none, and gives it as both `train` and `validation`.
JobData open_evaluation_data(const DatasetsConfig& config, Share share, const FileLists& pinned);

bool has_validation_data(const DataConfig& data);

/// Throws bad input unless the job's tokenizer is `own`, or only adds tokens to it. `own` came with the
/// weights that `key` names.
void require_models_tokenizer(const DataConfig& data, const Tokenizer& own, const char* key);

/// "1,024 samples with fingerprint 0123456789ab"
std::string describe(const Dataset& data);

}  // namespace braid::data
