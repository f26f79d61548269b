#include "runtime/checkpointing/run_choice.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "runtime/config/resolved.h"
#include "support/machine.h"

namespace braid {
namespace {

// Those that pass a test, or all if none does, as it then tells nothing.
template <class Test>
std::set<std::string> favoured_runs(const std::vector<StoredRun>& runs, const Test& test) {
  const bool tells = std::ranges::any_of(runs, test);
  std::set<std::string> ids;
  for (const StoredRun& each : runs) {
    if (!tells || test(each)) ids.insert(each.run.id);
  }
  return ids;
}

}  // namespace

std::vector<LoggedStep> logged_on_nodes(const std::function<LoggedStep()>& read,
                                        const std::vector<std::string>& nodes, Communicator& group) {
  LoggedStep mine;
  try {
    if (std::ranges::find(nodes, nodes[group.rank()]) - nodes.begin() == group.rank()) mine = read();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the other nodes have copies.
  }
  const auto numbers = gather_numbers(group, {static_cast<double>(mine.step), mine.time});
  const std::vector<std::string> runs = gather_text(group, is_run_id(mine.run) ? mine.run : "");
  std::vector<LoggedStep> all(runs.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    all[rank] = {static_cast<int64_t>(numbers[rank][0]), numbers[rank][1], runs[rank]};
  }
  std::ranges::stable_sort(all, std::greater(), &LoggedStep::time);
  return all;
}

std::optional<Run> earlier_run(const Job& job, const Catalog& catalog, const std::vector<LoggedStep>& saves) {
  const StartOptions& start = job.start;
  if (!start.generation.run.empty()) return catalog.run_called(start.generation.run);
  const std::string folder = job.checkpoint.value_or(CheckpointConfig()).dir;
  std::vector<StoredRun> runs = catalog.runs;
  const auto id_of = [](const StoredRun& each) { return each.run.id; };

  // The nodes that have the job's own checkpoints may be away.
  const LoggedStep& last = saves.front();
  const bool is_missing =
      last.step > 0 && !last.run.empty() && std::ranges::count(runs, last.run, id_of) == 0;
  if (is_missing) {
    constexpr double latest_time = 1e11;
    runs.push_back({{last.run}, last.step, static_cast<int64_t>(std::min(last.time, latest_time))});
  }
  if (start.run) return named_run(runs, *start.run, folder).run;
  if (runs.empty()) return std::nullopt;

  const std::set<std::string> logged = favoured_runs(runs, [&](const StoredRun& each) {
    return std::ranges::any_of(saves, [&](const LoggedStep& save) {
      return save.step > 0 && (save.run.empty() ? !each.run.adopted.empty() : save.run == each.run.id);
    });
  });
  const std::string settings = settings_digest(resolved_settings(job, Precision::fp32));
  const std::set<std::string> alike =
      favoured_runs(runs, [&](const StoredRun& each) { return each.settings == settings; });
  std::vector<std::string> meant;
  std::ranges::set_intersection(logged, alike, std::back_inserter(meant));
  if (meant.size() == 1 && (runs.size() == 1 || !is_missing || meant.front() != last.run)) {
    return catalog.run_called(meant.front());
  }
  if (start.restarts) return std::nullopt;
  throw AgreedError(ExitStatus::bad_input,
                    fmt::format("{} runs have saved in {}, and nothing tells which of them this job is:{}\n  "
                                "To go on with one, add "
                                "--run ID. To begin a new run beside them, add --restart.",
                                runs.size(), folder, describe_runs(runs)));
}

Run new_run(const Generation& generation, Communicator& group) {
  return {generation.family.empty() ? broadcast_text(group, 0, random_id()) : generation.family};
}

}  // namespace braid
