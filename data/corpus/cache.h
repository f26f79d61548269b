// The token cache, which tokenizes a corpus only once. An entry is the file KEY.tokens, which is written as
// KEY.partial and renamed when it is complete.
#pragma once

#include <functional>

#include "data/corpus/cache_file.h"

namespace braid::data {

/// Takes an entry's batches in order, each with the number of input bytes that it was read from.
using BatchSink = std::function<void(const TokenBatch& batch, int64_t input_bytes)>;

struct CacheRequest {
  Paths files;
  /// Everything that affects the result, other than the files and the tokenizer's fingerprint.
  std::vector<std::string> options;
  std::function<void(const BatchSink&)> run;
  bool has_documents = false;  ///< Its batches hold tokens, and mark the ends of documents.
};

/// Finds the entry in `recipe.cache`, or builds it. The recipe must have a tokenizer. An id outside the
/// vocabulary is bad input. A damaged entry adds to `notes`.
CacheEntry tokenize_with_cache(const CacheRequest& request, const CorpusRequirements& recipe,
                               std::vector<std::string>& notes);

/// A batch with the narrowest ids that fit the vocabulary.
TokenBatch empty_batch(const CorpusRequirements& recipe);

/// The recipe's end token, or else its tokenizer's. Having none is bad input, which says that it is needed
/// `purpose`.
Token end_token_of(const CorpusRequirements& recipe, std::string_view purpose);

}  // namespace braid::data
