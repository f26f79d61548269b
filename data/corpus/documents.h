// Ways to tell where the documents of a token stream start, for `TokenSource::document_starts`.
#pragma once

#include <functional>

#include "data/corpus/corpus.h"

namespace braid::data {

/// A document starts at position 0, and after each `end` token.
std::shared_ptr<const TokenSource> with_documents_ended_by(std::shared_ptr<const TokenSource> source,
                                                           Token end);

/// A list of positions in a file, which is searched in place.
struct DocumentIndex {
  int64_t size = 0;
  /// They must not decrease. Any number of threads may call it at once.
  std::function<int64_t(int64_t entry)> position;
  std::string complaint;  ///< The message if they do.
};

/// A document starts at position 0, and at each position in the index.
std::shared_ptr<const TokenSource> with_document_index(std::shared_ptr<const TokenSource> source,
                                                       DocumentIndex index);

}  // namespace braid::data
