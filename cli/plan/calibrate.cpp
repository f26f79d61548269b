#include "cli/plan/calibrate.h"

#include <algorithm>
#include <cmath>

#include "cli/plan/measured_runs.h"
#include "config/cluster_file.h"
#include "support/error.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid {
namespace {

std::string errors_of(const Cluster& cluster, const std::vector<MeasuredRun>& runs) {
  double total = 0;
  double worst = 0;
  for (const MeasuredRun& run : runs) {
    const double error = 100 * std::abs(predicted_seconds(cluster, run) / run.seconds - 1);
    total += error;
    worst = std::max(worst, error);
  }
  return fmt::format("{:.1f}% on average and {:.1f}% at worst", total / static_cast<double>(runs.size()),
                     worst);
}

void list_runs(const Cluster& cluster, const std::vector<MeasuredRun>& runs) {
  for (const MeasuredRun& run : runs) {
    const double predicted = predicted_seconds(cluster, run);
    print(fmt::format("{}: measured {:.4g} s, predicted {:.4g} s ({:+.1f}%), {}\n", run.origin, run.seconds,
                      predicted, 100 * (predicted / run.seconds - 1), to_string(run.plan)));
  }
}

}  // namespace

void calibrate(const CalibrateOptions& options) {
  const Cluster cluster = read_cluster(options.cluster);
  refuse_to_overwrite(options.output, "--output", {options.runs, options.check.value_or("")});
  const std::vector<MeasuredRun> runs = read_runs(options.runs, cluster);
  const std::vector<MeasuredRun> others =
      options.check ? read_runs(*options.check, cluster) : std::vector<MeasuredRun>();

  const auto is_far_off = [&](const MeasuredRun& run) {
    return std::abs(std::log(predicted_seconds(cluster, run) / run.seconds)) > std::log(30);
  };
  if (const auto odd = std::ranges::find_if(runs, is_far_off); odd != runs.end()) {
    throw bad_input(
        "{}: iter_time_s is {}, but such a run should take about {:.3g} s; is it in seconds, and for one "
        "step?",
        odd->origin, odd->seconds, predicted_seconds(cluster, *odd));
  }

  const Cluster fitted = calibrated(cluster, runs);
  if (options.lists_runs) {
    list_runs(fitted, runs);
    list_runs(fitted, others);
  }
  const auto report = [&](const std::vector<MeasuredRun>& scored) {
    return fmt::format("{}: off by {} (unfitted: {}).", counted(std::ssize(scored), "run"),
                       errors_of(fitted, scored), errors_of(cluster, scored));
  };
  std::string summary = "Fitted to " + report(runs);
  write_text(options.output, fmt::format("# {}\n{}", summary, cluster_text(fitted)));
  if (!others.empty()) {
    summary += "\nChecked on " + report(others);
  }
  print(fmt::format("{}\nWrote {}\n", summary, options.output.string()));
}

}  // namespace braid
