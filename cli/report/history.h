#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace braid::cli {

/// The course that a folder's latest run has taken to its last step. What was lost in a failure and done
/// again appears once.
struct RunHistory {
  /// What a model reports beside its loss, and an evaluation's accuracy. Each has values by step.
  struct Metric {
    std::map<int64_t, double> training;
    std::map<int64_t, double> validation;
  };

  /// A score in an evaluation. It has NaN for what it lacks.
  struct Score {
    std::string source;
    double loss = 0;
    double perplexity = 0;
  };

  struct Step {
    double loss = 0;
    double seconds = 0;
    double samples = 0;
    double tokens = 0;  ///< Without padding.
    double peak_bytes = 0;
    double lr = 0;
    double grad_norm = 0;
    double epoch = 0;
  };

  /// One of the plans that a choice was among.
  struct Candidate {
    std::string plan;
    double predicted_seconds = 0;
    double uncertainty = 0;
    double predicted_peak_bytes = 0;
    double measured_steps = 0;
  };

  struct Choice {
    std::string plan;
    std::string reason;
    double predicted_seconds = 0;
    double predicted_peak_bytes = 0;
    bool is_trial = false;
    std::vector<Candidate> candidates;
  };

  std::map<int64_t, Step> steps;
  std::map<std::string, Metric> metrics;
  /// These are by the step that they came after.
  std::map<int64_t, std::vector<Score>> evaluations;  ///< Of all the data, and then of each source.
  std::map<int64_t, Choice> plans;
  std::map<int64_t, std::string> saves;
  std::multimap<int64_t, std::string> memberships;
  /// By step, and then by layer and expert. Only some steps have them.
  std::map<int64_t, std::vector<std::vector<double>>> expert_loads;
  std::vector<std::string> expert_layers;  ///< Those layers' names.

  int64_t replayed_steps = 0;
  int64_t damaged_lines = 0;
};

RunHistory read_history(const std::filesystem::path& output_dir);

}  // namespace braid::cli
