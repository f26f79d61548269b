// Detects changes to data files by their sizes and times.
#pragma once

#include "data/corpus/config.h"
#include "support/files.h"

namespace braid::data {

/// A list of files, with their sizes and times at one moment.
class InputFiles {
 public:
  /// It is bad input if one cannot be examined. Any write after this shows in that file's stamp.
  explicit InputFiles(Paths paths);

  const Paths& paths() const { return paths_; }
  const FileStamp& stamp(size_t index) const { return stamps_[index]; }
  int64_t bytes() const;
  /// In Unix seconds.
  int64_t last_modified() const;
  /// A line for each, with its path, size and times.
  std::string description() const;

  /// Throws bad input if any has changed. `activity` is such as "tokenized".
  void refuse_if_changed(const char* activity) const;

 private:
  Paths paths_;
  std::vector<FileStamp> stamps_;
};

}  // namespace braid::data
