#include "runtime/metrics/log_copies.h"

#include <algorithm>
#include <set>

#include "checkpoints/storage/storage.h"
#include "parallel/comm/agreement.h"
#include "support/checksum.h"
#include "support/machine.h"
#include "support/terminal.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

void warn(const std::string& reason) {
  print_error(fmt::format("Warning: the run's history on {} is incomplete: {}\n", node_name(), reason));
}

void attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    warn(error.what());
  }
}

}  // namespace

MetricsLogCopies::MetricsLogCopies(const fs::path& output_dir, const RunFilter& run, MetricsLog* own,
                                   Communicator& world)
    : world_(world) {
  const std::vector<std::string> nodes = gather_text(world, node_name());
  if (std::ranges::count(nodes, nodes.front()) == world.size()) {
    return;
  }
  if (first_sharers(output_dir, world)[world.rank()] == world.rank() && world.rank() > 0) {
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
    warn(*reason);
  }
}

}  // namespace braid
