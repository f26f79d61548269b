// Reads Megatron's indexed datasets (.bin and .idx).
#pragma once

#include "data/corpus/corpus.h"

namespace braid::data {

/// The sequences of PREFIX.bin, one after another. PREFIX.idx gives their type, with which a `dtype` must
/// agree, and their extent.
std::shared_ptr<const TokenSource> open_megatron(const std::filesystem::path& prefix,
                                                 const std::optional<std::string>& dtype, int64_t vocab,
                                                 bool finds_documents);

}  // namespace braid::data
