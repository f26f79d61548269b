// The files that hold the metrics.
#pragma once

#include <cmath>

#include "checkpoints/run_choice.h"
#include "runtime/metrics/retrying_appender.h"
#include "support/json.h"

namespace braid::runtime {

/// What an output folder holds of a run: metrics.jsonl, with the lines that were recorded there;
/// history.jsonl, with those that were recorded on other nodes; and both again for TensorBoard.
class MetricsLog {
 public:
  enum class Source { here, elsewhere };

  MetricsLog(const std::filesystem::path& output_dir, Source source);

  const std::filesystem::path& path() const { return lines_.path(); }

  /// Gives the reason, if these are the first of some lines that have to wait for room on the disk.
  std::optional<std::string> add(std::string_view lines);
  /// Writes the lines that are waiting, or throws.
  void flush() { lines_.flush(); }
  /// Takes in those of the whole run's lines that the folder lacks.
  void catch_up(const std::string& all_lines);

 private:
  std::optional<std::string> add_events(const std::string& records);
  std::optional<std::string> start_events();

  RetryingAppender lines_;
  std::optional<RetryingAppender> events_;  // Opened late, so that a run that is refused leaves none.
  std::string early_events_;                // Those from before it could be opened.
};

/// The lines of both files, or of any texts, each once and in the order of their times.
std::string read_metrics(const std::filesystem::path& output_dir);
std::string merge_lines(const std::vector<std::string>& texts);

/// A line of the metrics. The file may have been cut or edited, so a field that is missing or of another type
/// reads as NaN or as empty.
struct LoggedEvent {
  explicit LoggedEvent(std::string_view line);

  double number(const char* key) const { return fields[key].is_number() ? fields[key].number() : NAN; }
  std::string text(const char* key) const { return fields[key].is_string() ? fields[key].string() : ""; }
  /// What a step's rate counts: its input tokens, or without those, its targets.
  double tokens() const { return number(fields["input_tokens"].is_number() ? "input_tokens" : "tokens"); }
  /// The objects in an evaluation's `sources`.
  std::vector<JsonValue> sources() const;

  JsonValue fields;
  std::string kind;  ///< Empty if the line is no event.
  int64_t step = 0;
};

/// Picks one run's lines.
struct RunFilter {
  std::string run;
  bool takes_untagged = false;  ///< The lines that name no run.

  bool takes(std::string_view line) const;
  std::string apply(std::string_view lines) const;
};

/// One run's lines from after that time. It holds no others in memory.
std::string read_metrics_since(const std::filesystem::path& output_dir, const RunFilter& run, double time);
/// Zero if there is none.
double time_of_last_line(std::string_view lines);

/// What the lines of a folder say of the last checkpoint that was saved or resumed, and of the last step that
/// was trained or resumed. It is step 0 if there is none, or the job has been restarted since.
checkpoints::LoggedStep last_saved_step(const std::filesystem::path& output_dir,
                                        const std::optional<RunFilter>& filter = {});
checkpoints::LoggedStep last_trained_step(const std::filesystem::path& output_dir,
                                          const std::optional<RunFilter>& filter = {});

}  // namespace braid::runtime
