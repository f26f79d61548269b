// The tokenizer, template and configs that a checkpoint carries. They are in its first shard's metadata, and
// so have that file's checksum and replicas.
#pragma once

#include "checkpoints/inspection.h"
#include "checkpoints/safetensors.h"

namespace braid {

/// More would not fit in a safetensors header.
inline constexpr size_t most_stored_bytes = 64'000'000;

void add_to_metadata(const FileSet& files, Metadata& metadata);

/// Of a whole checkpoint. It may have none. Collective.
FileSet load_files(const Found& found, const Storage& storage);

}  // namespace braid
