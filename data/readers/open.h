// The entry point for reading data: picks the reader for a corpus's format.
#pragma once

#include "data/corpus/corpus.h"

namespace braid::data {

/// Text with a tokenizer, and records, are tokenized into the cache unless they are there already. Processes
/// that ask for the same at once wait for one of them to do it. Whatever is wrong with a file is bad input
/// that names the file, the position and the fix.
Corpus open_corpus(const Paths& paths, const CorpusConfig& config, const CorpusRequirements& recipe);

}  // namespace braid::data
