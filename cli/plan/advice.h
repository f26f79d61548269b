// `braid plan`: plans for a cluster without running on it.
#pragma once

#include "cli/plan/sample_lengths.h"
#include "config/job_file.h"
#include "planner/alternatives.h"

namespace braid::cli {

struct AdviceOptions {
  std::optional<std::filesystem::path> cluster;
  /// From a run. Without a cluster, its machines are planned for.
  std::optional<std::filesystem::path> profile;
  std::optional<std::filesystem::path> trace;   ///< Where to write the best plan's predicted step.
  std::vector<std::filesystem::path> netbench;  ///< Its outputs, whose rates replace the cluster's.
  SampleLengths lengths;
  planner::Goal goal;
  int count = 5;
  bool as_json = false;
};

/// What `braid plan` prints. Plans are best first.
struct Advice {
  std::string heading;
  std::vector<std::string> notes;
  std::vector<planner::Candidate> plans;
  std::vector<int64_t> switch_bytes;  ///< For each plan, the peak of a switch to it from the best.
  std::vector<planner::Alternative> alternatives;
  bool compares_with_uniform = false;  ///< The search has chosen stages of unequal tensor degrees.
  std::optional<planner::Candidate> best_uniform;
  planner::Goal goal;
  bool has_steps = false;
  int64_t tokens = 0;  ///< In a step. Zero for a model that has none.
  int64_t samples = 0;
  int devices = 0;
  double search_seconds = 0;
};

/// Prints advice. Throws if nothing fits in memory, in the budget or before the deadline.
void advise(const config::JobFile& file, const AdviceOptions& options);

std::string advice_text(const Advice& advice);
std::string advice_json(const Advice& advice);

}  // namespace braid::cli
