// Which files a job's data is read from.
#pragma once

#include "config/job.h"

namespace braid {

/// Expands patterns to the files that they matched when the run began.
class FileLister {
 public:
  /// A pattern that `job.start.data_files` lacks, or that has lost a file since, is matched anew. The job
  /// must outlive it.
  explicit FileLister(const Job& job) : job_(job), known_(job.start.data_files) {}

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

  const Job& job_;
  FileLists known_;
  FileLists lists_;
  bool has_left_out_ = false;
};

/// What all of the job's patterns expand to, and what else is pinned with them.
FileLists data_files_of(const Job& job);

/// The permissions that all of a job's output must lack, so as to be no more readable than its data and the
/// weights that it starts from.
std::filesystem::perms withheld_from_output(const Job& job);

}  // namespace braid
