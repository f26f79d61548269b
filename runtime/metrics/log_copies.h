#pragma once

#include "parallel/comm/communicator.h"
#include "runtime/metrics/metrics_log.h"

namespace braid::runtime {

/// Keeps the run's history in every output folder that the nodes do not share, so that it outlives any of
/// them. A folder that fails gets a warning, and training goes on. Every call is collective.
class MetricsLogCopies {
 public:
  /// Gives each folder all that any other has of the run. `own` is rank 0's log.
  MetricsLogCopies(const std::filesystem::path& output_dir, const RunFilter& run, MetricsLog* own,
                   parallel::Communicator& world);

  bool has_any() const { return has_any_; }
  bool has_own() const { return copy_.has_value(); }
  /// Takes rank 0's `lines`.
  void add(const std::string& lines);

 private:
  void pool(const std::filesystem::path& output_dir, const RunFilter& run, MetricsLog* metrics_log);

  parallel::Communicator& world_;
  bool has_any_ = false;
  std::optional<MetricsLog> copy_;
};

/// What every node's metrics say of all runs' progress. Collective. `nodes` is by rank.
checkpoints::LoggedProgress read_logged_progress(const std::filesystem::path& output_dir,
                                                 const std::vector<std::string>& nodes,
                                                 parallel::Communicator& world);
/// The same for one run. It reads the files again only if `all` has a line that may be of another.
checkpoints::LoggedProgress progress_of_run(const RunFilter& run, const checkpoints::LoggedProgress& all,
                                            const std::filesystem::path& output_dir,
                                            const std::vector<std::string>& nodes,
                                            parallel::Communicator& world);

}  // namespace braid::runtime
