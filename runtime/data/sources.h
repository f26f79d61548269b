// A job's data, opened.
#pragma once

#include "runtime/config/job.h"
#include "runtime/data/mix.h"

namespace braid {

struct JobData {
  Mix train;
  std::vector<std::unique_ptr<Dataset>> validation;  ///< One for each corpus that has any.
  std::optional<std::string> tokenizer_fingerprint;  ///< If one was needed.
  std::vector<std::string>
      checksums;  ///< Of each training corpus's files, if its fingerprint covers only a part.
  FileLists file_lists;
  std::vector<std::string> notes;  ///< For the user.

  /// Tells the validation data from other data: "" if there is none.
  std::string describe_validation() const;
};

/// Tokenizes whatever is not in the cache yet. Each rank also reads its `share` of the first gibi-token of
/// token files, so that a stray id is found before training starts; one beyond that is found when its sample
/// is loaded. The first share shows its progress. Patterns keep to `job.start.data_files`.
JobData open_data(const Job& job, Share share);

/// "1,024 samples with fingerprint 0123456789ab"
std::string describe(const Dataset& data);

}  // namespace braid
