// Files of integers, mapped into memory. None keeps a descriptor open.
#pragma once

#include "data/corpus/corpus.h"

namespace braid::data {

/// A little-endian integer type.
struct IdType {
  std::string_view name;
  int64_t bytes = 0;
  void (*widen)(std::span<const std::byte> from, std::span<int64_t> to) = nullptr;
};

/// By NumPy's name for it, such as "uint16".
const IdType& id_type(std::string_view name);

/// Where a file's ids lie.
struct IdArray {
  IdType type;
  int64_t offset = 0;  ///< In bytes.
  int64_t count = 0;
};

/// `advice` ends the error about an id outside the vocabulary.
std::shared_ptr<const TokenSource> map_ids(const std::filesystem::path& path, const IdArray& array,
                                           int64_t vocab, std::string advice);

/// Each byte is a token.
std::shared_ptr<const TokenSource> open_bytes(const std::filesystem::path& path, int64_t vocab);

/// Whether it starts with llm.c's magic number.
bool has_token_header(const File& file);

/// A file that has llm.c's header, or else is bare integers of type `dtype`.
std::shared_ptr<const TokenSource> open_token_file(const std::filesystem::path& path,
                                                   const std::optional<std::string>& dtype, int64_t vocab);

}  // namespace braid::data
