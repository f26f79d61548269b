// Tokenizes plain text files into one stream of tokens.
#pragma once

#include "data/corpus/corpus.h"
#include "support/units.h"

namespace braid::data {

/// The ids that the recipe's tokenizer gives each whole file, with the end token between two files. Without a
/// tokenizer, they are the bytes of the text. They do not depend on `piece_bytes`, which is about how much a
/// thread encodes at once.
Corpus open_plain_text(const Paths& files, CorpusRequirements recipe, int64_t piece_bytes = 256 * kibibyte);

}  // namespace braid::data
