// `braid report`
#pragma once

#include <filesystem>

namespace braid::cli {

/// Writes report.html into a run's output folder. The page has no script, and fetches nothing.
void write_report(const std::filesystem::path& output_dir);

}  // namespace braid::cli
