// The format of a token cache's file: the ids or the examples, the end offset of each example or document,
// the tally and a footer.
#pragma once

#include "data/corpus/corpus.h"
#include "support/checksum.h"
#include "support/files.h"

namespace braid::data {

/// Increase it whenever the same inputs would give a different file.
inline constexpr int cache_file_version = 3;

/// A part of a cache entry, which any thread can produce. It holds tokens or examples, but not both.
struct TokenBatch {
  int64_t id_bytes = 0;  ///< 2 or 4.
  std::string bytes;
  std::vector<int64_t> ends;  ///< Of each example or marked document, within `bytes`.
  CorpusStats tally;

  void add_tokens(std::span<const Token> tokens);
  void add_example(const MaskedTokens& example);
  /// Either all of an entry's examples have labels, or none has.
  void add_labelled_example(const std::vector<Token>& tokens, int32_t label);
  /// Marks the end of a document, after the tokens so far.
  void end_document() { ends.push_back(std::ssize(bytes)); }
};

/// Its errors advise setting data.cache.
class CacheFileWriter {
 public:
  CacheFileWriter(const std::filesystem::path& path, int64_t id_bytes);

  void add(const TokenBatch& batch);
  /// Completes the file, and returns once it is on the disk.
  void finish(const std::string& key);

 private:
  void append(std::string_view bytes);

  File file_;
  File ends_out_;  // The ends wait in a file without a name, so that they take no memory.
  File ends_in_;
  Checksum checksum_;
  int64_t id_bytes_;
  int64_t written_ = 0;
  int64_t examples_ = 0;
  CorpusStats tally_;
};

/// It has examples if any were written, and otherwise tokens, of which there may be none.
struct CacheEntry {
  std::shared_ptr<const TokenSource> tokens;
  std::shared_ptr<const Examples> examples;
  CorpusStats tally;
};

/// Empty if the file is damaged, or was not built for `key`. All of it is checked, unless it is over a
/// gibibyte and nothing has written to it since it was made. `has_documents` says that its batches held
/// tokens, and marked the ends of documents. Its examples have labels if the recipe's objective has.
std::optional<CacheEntry> open_cache_file(const std::filesystem::path& path, const std::string& key,
                                          const CorpusRequirements& recipe, bool has_documents);

/// `error`, with the advice to set data.cache.
Error cache_error(const Error& error);

}  // namespace braid::data
