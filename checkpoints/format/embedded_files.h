// The tokenizer, template and configs that a checkpoint carries. They are in its first shard's metadata, and
// so have that file's checksum and replicas.
#pragma once

#include "checkpoints/format/manifest.h"
#include "checkpoints/format/safetensors.h"

namespace braid::checkpoints {

/// More would not fit in a safetensors header.
inline constexpr size_t max_embedded_bytes = 64'000'000;

void add_to_metadata(const FileSet& files, Metadata& metadata);

/// The inverse. `shard` names the file in the error for damaged content.
FileSet files_in_metadata(const Metadata& metadata, const std::string& shard);

}  // namespace braid::checkpoints
