#include "cli/plan/calibrate.h"

#include <algorithm>
#include <cmath>

#include "cli/plan/measured_runs.h"
#include "config/cluster_file.h"
#include "support/error.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

std::string errors_of(const planner::Cluster& cluster, const std::vector<planner::MeasuredRun>& runs) {
  double total = 0;
  double worst = 0;
  for (const planner::MeasuredRun& run : runs) {
    const double error = 100 * std::abs(planner::predicted_seconds(cluster, run) / run.seconds - 1);
    total += error;
    worst = std::max(worst, error);
  }
  return fmt::format("{:.1f}% on average and {:.1f}% at worst", total / static_cast<double>(runs.size()),
                     worst);
}

void list_runs(const planner::Cluster& cluster, const std::vector<planner::MeasuredRun>& runs) {
  for (const planner::MeasuredRun& run : runs) {
    const double predicted = planner::predicted_seconds(cluster, run);
    print(fmt::format("{}: measured {:.4g} s, predicted {:.4g} s ({:+.1f}%), {}\n", run.origin, run.seconds,
                      predicted, 100 * (predicted / run.seconds - 1), parallel::to_string(run.plan)));
  }
}

}  // namespace

void calibrate(const CalibrateOptions& options) {
  const planner::Cluster cluster = config::read_cluster(options.cluster);
  refuse_to_overwrite(options.output, "--output", {options.runs, options.check.value_or("")});
  const std::vector<planner::MeasuredRun> runs = read_runs(options.runs, cluster);
  const std::vector<planner::MeasuredRun> others =
      options.check ? read_runs(*options.check, cluster) : std::vector<planner::MeasuredRun>();

  const auto is_far_off = [&](const planner::MeasuredRun& run) {
    return std::abs(std::log(planner::predicted_seconds(cluster, run) / run.seconds)) > std::log(30);
  };
  if (const auto odd = std::ranges::find_if(runs, is_far_off); odd != runs.end()) {
    throw bad_input(
        "{}: iter_time_s is {}, but such a run should take about {:.3g} s; is it in seconds, and for one "
        "step?",
        odd->origin, odd->seconds, planner::predicted_seconds(cluster, *odd));
  }

  const planner::Cluster fitted = planner::calibrated(cluster, runs);
  if (options.lists_runs) {
    list_runs(fitted, runs);
    list_runs(fitted, others);
  }
  const auto report = [&](const std::vector<planner::MeasuredRun>& scored) {
    return fmt::format("{}: off by {} (unfitted: {}).", counted(std::ssize(scored), "run"),
                       errors_of(fitted, scored), errors_of(cluster, scored));
  };
  std::string summary = "Fitted to " + report(runs);
  write_text(options.output, fmt::format("# {}\n{}", summary, config::cluster_text(fitted)));
  if (!others.empty()) {
    summary += "\nChecked on " + report(others);
  }
  print(fmt::format("{}\nWrote {}\n", summary, options.output.string()));
}

}  // namespace braid::cli
