// Reads a CSV file of measured training runs, for calibrating the planner.
#pragma once

#include <filesystem>

#include "planner/calibration/calibration.h"

namespace braid::cli {

/// Reads a CSV file of runs on devices that the cluster has. It prints a note for each that Braid could not
/// have run, and leaves that one out. There is always at least one.
std::vector<planner::MeasuredRun> read_runs(const std::filesystem::path& file,
                                            const planner::Cluster& cluster);

}  // namespace braid::cli
