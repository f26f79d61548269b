#include "runtime/checkpointing/run_choice.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "runtime/config/resolved.h"
#include "support/machine.h"

namespace braid {
namespace {

// The names of those that pass a test.
std::set<std::string> runs_where(const std::vector<StoredRun>& runs,
                                 const std::function<bool(const StoredRun&)>& test) {
  std::set<std::string> names;
  for (const StoredRun& each : runs) {
    if (test(each)) names.insert(each.name);
  }
  return names;
}

// The runs that the job may well be. `logs` has each node's `last_trained_step`.
std::set<std::string> likely_runs(const Job& job, const std::vector<StoredRun>& runs,
                                  const std::vector<LoggedStep>& logs) {
  const std::map<std::string, std::string> settings = resolved_settings(job, Precision::fp32);
  const std::string digest = settings_digest(settings);
  const auto is_alike = [&](const StoredRun& each) { return each.settings == digest; };
  const auto has_same_output = [&](const StoredRun& each) {
    return each.output_dirs.contains(settings.at("output.dir"));
  };
  const auto nodes_that_logged = [&](const StoredRun& each) {
    return std::ranges::count_if(logs, [&](const LoggedStep& log) {
      return log.step > 0 && (log.run.empty() ? !each.run.adopted.empty() : log.run == each.run.id);
    });
  };
  const bool has_alike = std::ranges::any_of(runs, is_alike);

  if (logs.front().time == 0) {
    // Equal settings are no reason to give up the work of a job that has another output folder.
    return has_alike && !job.start.restarts ? runs_where(runs, is_alike) : runs_where(runs, has_same_output);
  }
  if (std::ranges::none_of(runs, nodes_that_logged)) {
    return runs_where(runs, [&](const StoredRun& each) { return is_alike(each) && has_same_output(each); });
  }
  // What only some nodes have logged, with other settings, may be left over from another job.
  return runs_where(runs, [&](const StoredRun& each) {
    return has_alike ? is_alike(each) && nodes_that_logged(each) > 0
                     : nodes_that_logged(each) == std::ssize(logs);
  });
}

}  // namespace

std::vector<LoggedStep> logged_on_nodes(const std::function<LoggedStep()>& read,
                                        const std::vector<std::string>& nodes, Communicator& group) {
  const auto is_first_of_node = [&](int rank) {
    return std::ranges::find(nodes, nodes[rank]) - nodes.begin() == rank;
  };
  LoggedStep mine;
  try {
    if (is_first_of_node(group.rank())) mine = read();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the other nodes have copies.
  }
  const auto numbers = gather_numbers(group, {static_cast<double>(mine.step), mine.time});
  const std::vector<std::string> runs = gather_text(group, is_run_id(mine.run) ? mine.run : "");
  std::vector<LoggedStep> all;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (is_first_of_node(rank)) {
      all.push_back({static_cast<int64_t>(numbers[rank][0]), numbers[rank][1], runs[rank]});
    }
  }
  std::ranges::stable_sort(all, std::greater(), &LoggedStep::time);
  return all;
}

std::optional<Run> earlier_run(const Job& job, const Catalog& catalog, const std::vector<std::string>& nodes,
                               Communicator& group) {
  const StartOptions& start = job.start;
  if (!start.generation.run.empty()) return catalog.deserialize(start.generation.run);
  const std::string folder = job.checkpoint.value_or(CheckpointConfig()).dir;
  std::vector<StoredRun> runs = catalog.runs;

  // The nodes that have the job's own checkpoints may be away.
  const LoggedStep save =
      logged_on_nodes([&] { return last_saved_step(job.output_dir); }, nodes, group).front();
  const bool is_missing =
      save.step > 0 && !save.run.empty() &&
      std::ranges::none_of(runs, [&](const StoredRun& each) { return each.run.id == save.run; });
  if (is_missing) {
    constexpr double latest_time = 1e11;
    runs.push_back({.run = {save.run},
                    .name = save.run,
                    .step = save.step,
                    .time = static_cast<int64_t>(std::min(save.time, latest_time))});
  }
  if (start.run) return named_run(runs, *start.run, folder).run;
  if (catalog.runs.empty()) return is_missing ? std::optional(Run{save.run}) : std::nullopt;

  const auto logs = logged_on_nodes([&] { return last_trained_step(job.output_dir); }, nodes, group);
  const std::set<std::string> likely = likely_runs(job, runs, logs);
  // Each rank may have its own path to the output folder.
  const std::string meant = broadcast_text(group, 0, likely.size() == 1 ? *likely.begin() : "");
  if (!meant.empty() && !(is_missing && meant == save.run)) return named_run(runs, meant, folder).run;
  if (start.restarts) return std::nullopt;
  throw AgreedError(
      ExitStatus::bad_input,
      fmt::format("cannot tell whether this job continues a run that has saved in {}:{}\n"
                  "  To resume one, add --run ID. To begin a new run and leave these alone, add --restart.",
                  folder, describe_runs(runs)));
}

Run new_run(const Generation& generation, Communicator& group) {
  return {generation.family.empty() ? broadcast_text(group, 0, random_id()) : generation.family};
}

}  // namespace braid
