#include "checkpoints/run_choice.h"

#include <algorithm>
#include <functional>

#include "parallel/comm/agreement.h"
#include "support/machine.h"

namespace braid::checkpoints {
namespace {

bool has_same_settings(const StoredRun& stored, const RunEvidence& evidence) {
  return stored.settings == evidence.settings;
}

int64_t nodes_that_logged(const StoredRun& stored, const RunEvidence& evidence) {
  return std::ranges::count_if(evidence.logged.steps, [&](const LoggedStep& log) {
    return log.step > 0 && (log.run.empty() ? !stored.run.adopted.empty() : log.run == stored.run.id);
  });
}

template <class Test>
std::vector<StoredRun> runs_where(std::vector<StoredRun> runs, const Test& test) {
  std::erase_if(runs, std::not_fn(test));
  return runs;
}

// A branch that another has continued is still the job's, if the metrics name it and the other is unlike the
// job.
std::vector<StoredRun> candidate_runs(const Catalog& catalog, const RunEvidence& evidence) {
  std::vector<StoredRun> runs = catalog.runs;
  for (const StoredRun& earlier : catalog.continued_branches) {
    const std::string& branch = earlier.run.branch();
    const auto may_be_the_job = [&](const StoredRun& each) {
      return each.run.has_taken(branch) && has_same_settings(each, evidence);
    };
    if (std::ranges::count(evidence.logged.saves, branch, &LoggedStep::branch) > 0 &&
        std::ranges::none_of(catalog.runs, may_be_the_job)) {
      runs.push_back(earlier);
    }
  }
  name_runs(runs);
  return runs;
}

std::vector<StoredRun> likely_runs(const std::vector<StoredRun>& runs, const RunEvidence& evidence,
                                   bool restarts) {
  const auto has_same_output = [&](const StoredRun& each) {
    return each.output_dirs.contains(evidence.output_dir);
  };
  const auto is_logged = [&](const StoredRun& each) { return nodes_that_logged(each, evidence) > 0; };
  std::vector<StoredRun> alike =
      runs_where(runs, [&](const StoredRun& each) { return has_same_settings(each, evidence); });
  const auto nodes_with_metrics =
      std::ranges::count_if(evidence.logged.steps, [](const LoggedStep& log) { return log.time > 0; });

  if (nodes_with_metrics == 0) {
    // Equal settings are no reason to give up the work of a job that has another output folder.
    return alike.empty() || restarts ? runs_where(runs, has_same_output) : alike;
  }
  if (std::ranges::none_of(runs, is_logged)) {
    return runs_where(alike, has_same_output);
  }
  if (!alike.empty()) {
    return runs_where(alike, is_logged);
  }
  // The settings have changed. What only some nodes have logged may be left over from another job.
  return runs_where(runs, [&](const StoredRun& each) {
    const int64_t nodes = nodes_that_logged(each, evidence);
    return nodes == nodes_with_metrics &&
           (nodes == std::ssize(evidence.logged.steps) || has_same_output(each));
  });
}

// Of each run, it keeps the branch that the metrics name last, or else those that continue it.
void drop_other_branches(std::vector<StoredRun>& likely, const std::vector<StoredRun>& runs,
                         const RunEvidence& evidence) {
  const auto is_on = [](const std::vector<StoredRun>& some, const std::string& branch) {
    return std::ranges::any_of(some, [&](const StoredRun& each) { return each.run.has_taken(branch); });
  };
  std::set<std::string> settled;
  for (const LoggedStep& save : evidence.logged.saves) {
    if (!is_on(runs, save.branch) || !settled.insert(save.run).second) {
      continue;
    }
    const auto is_that_branch = [&](const StoredRun& each) { return each.run.branch() == save.branch; };
    const bool has_that_branch = std::ranges::any_of(likely, is_that_branch);
    std::erase_if(likely, [&](const StoredRun& each) {
      return each.run.id == save.run &&
             !(has_that_branch ? is_that_branch(each) : each.run.has_taken(save.branch));
    });
  }
}

}  // namespace

std::optional<Run> earlier_run(const Catalog& catalog, const RunEvidence& evidence, const StartOptions& start,
                               const std::string& folder, parallel::Communicator& group) {
  if (!start.generation.run.empty()) {
    return catalog.deserialize(start.generation.run);
  }
  std::vector<StoredRun> runs = candidate_runs(catalog, evidence);

  // The nodes that have the job's own checkpoints may be away.
  const LoggedStep& save = evidence.logged.saves.front();
  const bool is_missing =
      save.step > 0 && !save.run.empty() &&
      std::ranges::none_of(runs, [&](const StoredRun& each) { return each.run.id == save.run; });
  if (is_missing) {
    constexpr double latest_logged_time = 1e11;
    runs.push_back({.run = {save.run},
                    .name = save.run,
                    .step = save.step,
                    .time = static_cast<int64_t>(std::min(save.time, latest_logged_time))});
  }
  if (start.run) {
    return named_run(runs, *start.run, folder).run;
  }
  if (catalog.runs.empty()) {
    return is_missing ? std::optional(Run{save.run}) : std::nullopt;
  }

  std::vector<StoredRun> likely = likely_runs(runs, evidence, start.restarts);
  drop_other_branches(likely, runs, evidence);
  // Each rank may have its own path to the output folder.
  const std::string meant = broadcast_text(group, 0, likely.size() == 1 ? likely.front().name : "");
  if (!meant.empty() && !(is_missing && meant == save.run)) {
    return named_run(runs, meant, folder).run;
  }
  if (start.restarts) {
    return std::nullopt;
  }
  throw AgreedError(
      ExitStatus::bad_input,
      fmt::format("cannot tell whether this job continues a run that has saved in {}:{}\n"
                  "  To resume one, add --run ID. To begin a new run and leave these alone, add --restart.",
                  folder, describe_runs(runs)));
}

Run new_run(const Generation& generation, parallel::Communicator& group) {
  return {generation.lineage.empty() ? broadcast_text(group, 0, random_id()) : generation.lineage};
}

}  // namespace braid::checkpoints
