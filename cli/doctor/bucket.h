#pragma once

#include "support/health.h"

namespace braid::cli {

/// Tries every kind of request that a job makes, in a temporary subfolder of an s3:// URL, and times an
/// upload and a download.
std::vector<Diagnosis> check_bucket(const std::filesystem::path& folder);

}  // namespace braid::cli
