#pragma once

#include "checkpoints/manifest.h"
#include "runtime/data/dataset.h"

namespace braid {

/// The settings that decide what a state means, by key. A job that differs in any of them is another job.
using Identity = std::map<std::string, std::string>;

Identity identity_of(const Job& job, const ModelSpec& spec, const Dataset& data);

/// Throws bad input, listing the differences, unless the checkpoint at `path` belongs to this job.
void require_same_job(const Identity& identity, const Manifest& manifest, const std::filesystem::path& path);

}  // namespace braid
