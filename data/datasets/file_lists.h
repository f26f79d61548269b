// Which files a job's data is read from.
#pragma once

#include "data/datasets/data_config.h"
#include "support/generation.h"

namespace braid::data {

/// Expands patterns to the files that they matched when the run began.
class FileLister {
 public:
  /// A pattern that `pinned` lacks, or that has lost a file since, is matched anew. `data` must outlive it.
  FileLister(const DataConfig& data, FileLists pinned) : data_(data), known_(std::move(pinned)) {}

  /// `paths` are the source's own, for training or validation. Files that are left out add to `notes`: a
  /// training pattern gives none that is for validation.
  Paths expand(const SourceConfig& source, const Paths& paths, std::vector<std::string>& notes);

  /// The day on which the run began.
  std::string date();

  bool has_left_out_validation() const { return has_left_out_; }
  /// Of all the patterns that have been expanded.
  const FileLists& lists() const { return lists_; }

 private:
  Paths remove_validation(Paths& files) const;

  const DataConfig& data_;
  FileLists known_;
  FileLists lists_;
  bool has_left_out_ = false;
};

/// What all the patterns expand to, and the date if any source needs one.
FileLists list_data_files(const DataConfig& data, const FileLists& pinned);

/// The files that hold the data, as far as they can be found.
Paths content_files(const DataConfig& data);

}  // namespace braid::data
