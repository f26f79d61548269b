#include "runtime/metrics/log_copies.h"

#include <algorithm>
#include <set>

#include "checkpoints/storage/storage_view.h"
#include "parallel/comm/agreement.h"
#include "support/checksum.h"
#include "support/machine.h"
#include "support/terminal.h"

namespace braid::runtime {
namespace {

namespace fs = std::filesystem;

void warn_of_incomplete_history(const std::string& reason) {
  print_error(fmt::format("Warning: the run's history on {} is incomplete: {}\n", node_name(), reason));
}

void attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    warn_of_incomplete_history(error.what());
  }
}

// Each node reads its own output folder. The latest comes first.
std::vector<checkpoints::LoggedStep> logged_on_nodes(const std::function<checkpoints::LoggedStep()>& read,
                                                     const std::vector<std::string>& nodes,
                                                     parallel::Communicator& group) {
  const auto is_first_of_node = [&](int rank) {
    return std::ranges::find(nodes, nodes[rank]) - nodes.begin() == rank;
  };
  checkpoints::LoggedStep mine;
  try {
    if (is_first_of_node(group.rank())) {
      mine = read();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the other nodes have copies.
  }
  const auto numbers = gather_numbers(group, {static_cast<double>(mine.step), mine.time});
  const std::vector<std::string> runs = gather_text(group, checkpoints::is_run_id(mine.run) ? mine.run : "");
  const std::vector<std::string> branches =
      gather_text(group, checkpoints::is_run_id(mine.branch) ? mine.branch : "");
  std::vector<checkpoints::LoggedStep> all;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (is_first_of_node(rank)) {
      all.push_back({static_cast<int64_t>(numbers[rank][0]), numbers[rank][1], runs[rank], branches[rank]});
    }
  }
  std::ranges::stable_sort(all, std::greater(), &checkpoints::LoggedStep::time);
  return all;
}

checkpoints::LoggedProgress read_progress(const fs::path& output_dir, const std::optional<RunFilter>& run,
                                          const std::vector<std::string>& nodes,
                                          parallel::Communicator& world) {
  return {.steps = logged_on_nodes([&] { return last_trained_step(output_dir, run); }, nodes, world),
          .saves = logged_on_nodes([&] { return last_saved_step(output_dir, run); }, nodes, world)};
}

}  // namespace

checkpoints::LoggedProgress read_logged_progress(const fs::path& output_dir,
                                                 const std::vector<std::string>& nodes,
                                                 parallel::Communicator& world) {
  return read_progress(output_dir, std::nullopt, nodes, world);
}

checkpoints::LoggedProgress progress_of_run(const RunFilter& run, const checkpoints::LoggedProgress& all,
                                            const fs::path& output_dir, const std::vector<std::string>& nodes,
                                            parallel::Communicator& world) {
  const auto is_own = [&](const checkpoints::LoggedStep& logged) {
    return logged.time == 0 || logged.run == run.run;
  };
  if (std::ranges::all_of(all.steps, is_own) && std::ranges::all_of(all.saves, is_own)) {
    return all;
  }
  return read_progress(output_dir, run, nodes, world);
}

MetricsLogCopies::MetricsLogCopies(const fs::path& output_dir, const RunFilter& run, MetricsLog* own,
                                   parallel::Communicator& world)
    : world_(world) {
  const std::vector<std::string> nodes = gather_text(world, node_name());
  if (std::ranges::count(nodes, nodes.front()) == world.size()) {
    return;
  }
  if (checkpoints::first_rank_sharing_folder(output_dir, world)[world.rank()] == world.rank() &&
      world.rank() > 0) {
    attempt([&] { copy_.emplace(output_dir, MetricsLog::Source::elsewhere); });
  }
  has_any_ = largest_of(world, {copy_ ? 1.0 : 0.0}).front() > 0;
  if (has_any_) {
    pool(output_dir, run, copy_ ? &*copy_ : own);
  }
}

// Nearly all folders hold one of a few versions, and each of those is sent once.
void MetricsLogCopies::pool(const fs::path& output_dir, const RunFilter& run, MetricsLog* metrics_log) {
  std::string mine;
  if (metrics_log != nullptr) {
    attempt([&] { mine = run.apply(read_metrics(output_dir)); });
  }
  const std::vector<std::string> sums = gather_text(world_, metrics_log != nullptr ? checksum_of(mine) : "");
  if (std::ranges::all_of(sums, [&](const std::string& sum) { return sum.empty() || sum == sums[0]; })) {
    return;
  }
  std::set<std::string> sent{""};
  std::vector<std::string> versions;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (!sent.insert(sums[rank]).second) {
      continue;
    }
    std::string version = broadcast_text(world_, rank, mine);
    if (metrics_log != nullptr) {
      versions.push_back(std::move(version));
    }
  }
  if (metrics_log != nullptr) {
    attempt([&] { metrics_log->catch_up(merge_lines(versions)); });
  }
}

void MetricsLogCopies::add(const std::string& lines) {
  if (!has_any_) {
    return;
  }
  const std::string news = broadcast_text(world_, 0, lines);
  if (const auto reason = copy_ ? copy_->add(news) : std::nullopt) {
    warn_of_incomplete_history(*reason);
  }
}

}  // namespace braid::runtime
