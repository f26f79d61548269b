// Tokenizes a corpus once. An entry is KEY.tokens, which is written as KEY.partial and renamed when it is
// whole.
#pragma once

#include <functional>

#include "data/corpus/cache_file.h"

namespace braid {

/// Takes an entry's batches in order, each with the number of input bytes that it stands for.
using BatchSink = std::function<void(const TokenBatch& batch, int64_t input_bytes)>;

struct CacheRequest {
  Paths files;
  /// All that decides the result, other than the files and the tokenizer's fingerprint.
  std::vector<std::string> options;
  std::function<void(const BatchSink&)> run;
};

/// An entry that is in `recipe.cache`, or is put there now. The recipe must have a tokenizer. An id outside
/// the vocabulary is bad input. A damaged entry adds to `notes`.
CacheEntry tokenize_with_cache(const CacheRequest& request, const Recipe& recipe,
                               std::vector<std::string>& notes);

/// With ids as narrow as the recipe allows.
TokenBatch empty_batch(const Recipe& recipe);

/// The recipe's, or else its tokenizer's. Having none is bad input, which says that it is needed `purpose`.
Token end_token_of(const Recipe& recipe, std::string_view purpose);

}  // namespace braid
