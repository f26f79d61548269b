#include "runtime/history/copies.h"

#include <algorithm>
#include <cstdio>
#include <set>

#include "parallel/comm/agreement.h"
#include "support/checksum.h"
#include "support/machine.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

void warn(const std::string& reason) {
  fmt::print(stderr, "Warning: the run's history on {} is incomplete: {}\n", node_name(), reason);
}

void attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    warn(error.what());
  }
}

}  // namespace

JournalCopies::JournalCopies(const fs::path& output_dir, Journal* own, Communicator& world) : world_(world) {
  const std::vector<std::string> nodes = gather_text(world, node_name());
  if (std::ranges::count(nodes, nodes.front()) == world.size()) return;
  if (claim(output_dir) && world.rank() > 0) {
    attempt([&] { copy_.emplace(output_dir, Journal::Source::elsewhere); });
  }
  has_any_ = largest_of(world, {copy_ ? 1.0 : 0.0}).front() > 0;
  if (has_any_) pool(output_dir, copy_ ? &*copy_ : own);
}

// Of the ranks that share a folder, only one can make an entry of a given name in it. Rank 0 tries first.
bool JournalCopies::claim(const fs::path& output_dir) {
  const fs::path sign = output_dir / (".keeper-" + broadcast_text(world_, 0, random_id()));
  bool is_keeper = false;
  std::error_code is_taken;
  for (const bool first : {true, false}) {
    if (first == (world_.rank() == 0)) {
      attempt([&] { make_folder(output_dir); });
      is_keeper = fs::create_directory(sign, is_taken);
    }
    barrier(world_);
  }
  if (is_keeper) fs::remove(sign, is_taken);
  return is_keeper;
}

// Nearly all folders hold one of a few versions, and each of those is sent once.
void JournalCopies::pool(const fs::path& output_dir, Journal* journal) {
  std::string mine;
  if (journal != nullptr) attempt([&] { mine = merge_lines({read_journal(output_dir)}); });
  const std::vector<std::string> sums = gather_text(world_, journal != nullptr ? checksum_of(mine) : "");
  if (std::ranges::all_of(sums, [&](const std::string& sum) { return sum.empty() || sum == sums[0]; })) {
    return;
  }
  std::set<std::string> sent{""};
  std::vector<std::string> versions;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (!sent.insert(sums[rank]).second) continue;
    std::string version = broadcast_text(world_, rank, mine);
    if (journal != nullptr) versions.push_back(std::move(version));
  }
  if (journal != nullptr) attempt([&] { journal->catch_up(merge_lines(versions)); });
}

void JournalCopies::add(const std::string& lines) {
  if (!has_any_) return;
  const std::string news = broadcast_text(world_, 0, lines);
  if (const auto reason = copy_ ? copy_->add(news) : std::nullopt) warn(*reason);
}

}  // namespace braid
