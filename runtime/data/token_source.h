#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "support/range.h"

namespace braid {

/// A long run of token ids.
class TokenSource {
 public:
  virtual ~TokenSource() = default;

  virtual int64_t size() const = 0;
  /// Fills `tokens` from `start` on. An id outside the vocabulary is bad input.
  virtual void read(int64_t start, std::span<int64_t> tokens) const = 0;
};

/// Maps a file of bytes, each of which is a token.
std::shared_ptr<TokenSource> open_text(const std::filesystem::path& path, int64_t vocab);

/// Maps a file of token ids, which has llm.c's header or else is bare integers of type `dtype`.
std::shared_ptr<TokenSource> open_tokens(const std::filesystem::path& path,
                                         const std::optional<std::string>& dtype, int64_t vocab);

}  // namespace braid
