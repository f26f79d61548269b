#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "support/error.h"

namespace braid {

/// For each pattern among a job's data files, the files that it matched when the run began. The keys and the
/// names leave out the folder that the pattern starts in, as that may differ between nodes.
using FileLists = std::map<std::string, std::vector<std::string>>;

/// `FileLists` also pins two values for the whole run, each as a list of one: the date that chat templates
/// see, and the commit of a model from the Hub.
inline constexpr const char* pinned_date = "date";
inline constexpr const char* pinned_model = "model.from";

/// One set of workers in a job's life under `braid launch`. Each change of nodes, and each restart, makes a
/// new one.
struct Generation {
  int64_t number = 0;  ///< From 1. It is 0 under any other launcher.
  std::string id;
  std::string reason;   ///< Why the one before it ended.
  std::string lineage;  ///< The same in both halves of a partitioned cluster. A local job has none.
  /// The ids of the last few generations, whose workers may no longer write checkpoints.
  std::vector<std::string> ancestors;
  bool job_has_begun = false;  ///< This, `saved_step` and `run` sum up earlier workers' heartbeats.
  int64_t saved_step = 0;
  std::string run;                         ///< Serialized.
  std::vector<std::string> trained_nodes;  ///< The nodes of the last generation that has begun.
  /// If there are any, it does not train. It only moves the checkpoints off these nodes.
  std::vector<std::string> leaving_nodes;
  /// That handover also uploads the checkpoints, as too few nodes stay to train.
  bool uploads = false;
  int first_ranks = 0;  ///< Of the first generation that has begun, or until then of this one.

  void merge_progress(bool has_begun, int64_t step, const std::string& their_run) {
    job_has_begun |= has_begun;
    saved_step = std::max(saved_step, step);
    if (run.empty()) {
      run = their_run;
    }
  }
  bool has_trained(const std::string& node) const { return std::ranges::count(trained_nodes, node) > 0; }
  bool operator==(const Generation&) const = default;
};

/// There are checkpoints, but none is intact. Nodes that are away may have the rest.
class StateMissing : public AgreedError {
 public:
  explicit StateMissing(const std::string& message) : AgreedError(ExitStatus::bad_input, message) {}
};

}  // namespace braid
