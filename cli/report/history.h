#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace braid::cli {

/// The course that a folder's latest run has taken to its last step. What was lost in a failure and done
/// again appears once.
struct RunHistory {
  struct Step {
    double loss = 0;
    double seconds = 0;
    double samples = 0;
    double tokens = 0;
    double peak_bytes = 0;
  };

  struct Choice {
    std::string plan;
    std::string reason;
    double predicted_seconds = 0;
    double predicted_peak_bytes = 0;
  };

  std::map<int64_t, Step> steps;
  /// These are by the step that they came after.
  std::map<int64_t, double> validation_losses;
  std::map<int64_t, Choice> plans;
  std::map<int64_t, std::string> saves;
  std::multimap<int64_t, std::string> memberships;

  int64_t replayed_steps = 0;
  int64_t damaged_lines = 0;
};

RunHistory read_history(const std::filesystem::path& output_dir);

}  // namespace braid::cli
