// The tokens that a job adds to its tokenizer, with `model.add_tokens`.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "support/range.h"

namespace braid::data {

class Tokenizer;

struct NewTokens {
  static constexpr int64_t max_count = 1 << 14;
  static constexpr int64_t max_bytes = 200;  ///< Of one.

  std::vector<std::string> texts;
  int64_t first_id = 0;

  bool empty() const { return texts.empty(); }
  Range ids() const { return {first_id, first_id + std::ssize(texts)}; }
  bool operator==(const NewTokens&) const = default;
};

/// The tokenizer at `path`, which also finds each of `tokens` in a text, as it is spelt and before any
/// normalizer runs. They are not special, so decoding keeps them. It is bad input unless they are new to it,
/// and get their ids.
std::shared_ptr<const Tokenizer> open_tokenizer(const std::filesystem::path& path, const NewTokens& tokens);

}  // namespace braid::data
