#pragma once

#include "planner/json.h"
#include "support/files.h"

namespace braid {

/// A run's metrics.jsonl. It is often on the same disk as the checkpoints, and training must outlast that
/// being full. So lines that cannot be written are kept, and tried again with the next.
class MetricsFile {
 public:
  explicit MetricsFile(const std::filesystem::path& output_dir);

  const std::filesystem::path& path() const { return file_.path(); }

  /// Gives the reason, if this is the first of some lines that have to wait.
  std::optional<std::string> record(const char* event, const Json& fields);
  /// Writes the lines that are waiting, or throws.
  void flush();

 private:
  File file_;
  std::string waiting_;
};

struct SavedStep {
  int64_t step = 0;
  double time = 0;  ///< Of the event, in Unix seconds.
};

/// The checkpoint that the metrics in a folder last tell of, as saved or resumed. Step 0 if there is none, or
/// the job has been restarted since.
SavedStep last_saved_step(const std::filesystem::path& output_dir);

}  // namespace braid
