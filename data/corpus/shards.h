// Concatenates the files of a sharded corpus.
#pragma once

#include "data/corpus/corpus.h"

namespace braid::data {

/// The shards, one after another, as one source. There must be some.
std::shared_ptr<const TokenSource> join(std::vector<std::shared_ptr<const TokenSource>> shards);
std::shared_ptr<const Images> join(std::vector<std::shared_ptr<const Images>> shards);

}  // namespace braid::data
