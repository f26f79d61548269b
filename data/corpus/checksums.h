// Checksums of data files, and guards that stop a run if a mapped file's content changes.
#pragma once

#include "data/corpus/corpus.h"
#include "data/corpus/input_files.h"

namespace braid::data {

/// A checksum of each file's full content. Those of large files are cached in `recipe.cache`, if it can be
/// written.
std::vector<std::string> file_checksums(const InputFiles& files, const CorpusRequirements& recipe);

/// A file that is mapped into memory, and so shows whatever is written to it.
struct MappedInput {
  std::filesystem::path path;
  FileStamp stamp;
  std::string checksum;
};

/// The same source, but a read is bad input if the file's content has changed. A file that is merely touched
/// is read again to make sure. One that is deleted or replaced by a rename is still mapped as it was.
std::shared_ptr<const TokenSource> guarded(std::shared_ptr<const TokenSource> source, MappedInput file);
std::shared_ptr<const Images> guarded(std::shared_ptr<const Images> source, MappedInput file);

}  // namespace braid::data
