// Reads, converts and tokenizes files of records, in parallel and through the cache.
#pragma once

#include "data/corpus/corpus.h"

namespace braid::data {

/// Tokens for packed documents, and otherwise examples. A recipe without a tokenizer gets that of bytes.
Corpus open_records(const Paths& files, const CorpusConfig& config, CorpusRequirements recipe);

}  // namespace braid::data
