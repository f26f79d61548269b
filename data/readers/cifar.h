// Reads CIFAR-10 and CIFAR-100.
#pragma once

#include "data/corpus/corpus.h"

namespace braid::data {

/// Maps a file of the "binary version" of CIFAR-10 or CIFAR-100.
std::shared_ptr<const Images> open_cifar(const std::filesystem::path& path, const CorpusConfig& config);

}  // namespace braid::data
