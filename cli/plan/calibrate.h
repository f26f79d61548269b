// `braid calibrate`: fits the cost model to measured runs.
#pragma once

#include <filesystem>
#include <optional>

namespace braid::cli {

struct CalibrateOptions {
  std::filesystem::path runs;  ///< A CSV file. docs/calibration.md explains its columns.
  std::filesystem::path cluster;
  std::filesystem::path output;
  std::optional<std::filesystem::path> check;  ///< More runs, which are scored but not fitted.
  bool lists_runs = false;
};

/// Fits a cluster's constants to measured runs, writes the fitted cluster file, and prints
/// how far off the runs were before and after.
void calibrate(const CalibrateOptions& options);

}  // namespace braid::cli
