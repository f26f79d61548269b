// Detects a data file's format, when the job does not set it.
#pragma once

#include "data/corpus/config.h"
#include "support/files.h"

namespace braid::data {

/// Parquet, Arrow, Megatron's index or llm.c's tokens.
std::optional<DataFormat> format_by_magic(const File& file);

/// By its extension, before any that says it is compressed.
std::optional<DataFormat> format_by_name(const std::filesystem::path& path);

/// The format of the files that `paths` stand for. It is bad input if they do not settle it, or disagree.
DataFormat detect_format(const Paths& paths, bool has_dtype);

}  // namespace braid::data
