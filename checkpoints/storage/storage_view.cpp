#include "checkpoints/storage/storage_view.h"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoints/storage/gather.h"
#include "support/error.h"
#include "support/files.h"
#include "support/first_error.h"
#include "support/machine.h"

namespace braid::checkpoints {
namespace {

template <class Item>
std::vector<Item> gather_union(const std::vector<Item>& mine, parallel::Communicator& group) {
  std::set<Item> all;
  for (const nlohmann::json& theirs : gather_values(group, mine)) {
    all.merge(theirs.get<std::set<Item>>());
  }
  return {all.begin(), all.end()};
}

}  // namespace

StorageView StorageView::shared(std::filesystem::path path, parallel::Communicator& group) {
  return on_nodes(std::move(path), std::vector<std::string>(group.size()), group);
}

StorageView StorageView::on_nodes(std::filesystem::path path, const std::vector<std::string>& nodes,
                                  parallel::Communicator& group) {
  StorageView storage;
  storage.path_ = is_in_bucket(path) ? absolute_path(path) : std::move(path);
  storage.group_ = &group;
  storage.reader_ = std::make_shared<EntryReader>(storage.path_);
  std::map<std::string, int> numbers;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::string node = is_in_bucket(storage.path_) ? "" : nodes[rank];
    const auto [site, is_new] = numbers.try_emplace(node, storage.site_count());
    if (is_new) {
      storage.names_.push_back(node);
      storage.ranks_.emplace_back();
    }
    storage.sites_.push_back(site->second);
    storage.ranks_[site->second].push_back(rank);
  }
  return storage;
}

StorageView StorageView::detected(std::filesystem::path path, const std::vector<std::string>& nodes,
                                  parallel::Communicator& group) {
  if (is_in_bucket(path) || std::ranges::count(nodes, nodes.front()) == group.size()) {
    return shared(std::move(path), group);
  }
  std::vector<std::string> sites;
  for (const int first : first_rank_sharing_folder(path, group)) {
    sites.push_back(nodes[first]);
  }
  return on_nodes(std::move(path), sites, group);
}

StorageView StorageView::for_another_thread(parallel::Communicator& group) const {
  StorageView copy = *this;
  copy.group_ = &group;
  copy.reader_ = std::make_shared<EntryReader>(path_);
  return copy;
}

StorageView StorageView::of_run(Run run, bool owns_unknown) const {
  StorageView narrowed = *this;
  narrowed.run_ = std::move(run);
  narrowed.owns_unknown_ = [owns_unknown](const StoredEntry& /*entry*/) { return owns_unknown; };
  return narrowed;
}

// One that the system would not read may be the run's newest, so it counts even beside another run's.
StorageView StorageView::of_run(Run run) const {
  bool has_own = false;
  bool has_others = false;
  read_on_leaders([&] {
    for (const StoredEntry& entry : reader_->read_all()) {
      has_own |= entry.belongs_to(run);
      has_others |= entry.has_known_owner() && !entry.belongs_to(run);
    }
  });
  StorageView narrowed = of_run(std::move(run), /*owns_unknown=*/false);
  narrowed.owns_unknown_ = [has_own, has_others, steps = narrowed.steps()](const StoredEntry& entry) {
    if (!has_own && !steps.empty() && !std::ranges::binary_search(steps, entry.step)) {
      return false;
    }
    return entry.state == StoredEntry::State::unreadable ||
           (entry.state == StoredEntry::State::damaged && !has_others);
  };
  return narrowed;
}

bool StorageView::owns(const StoredEntry& entry) const {
  if (!run_) {
    return true;
  }
  return entry.has_known_owner() ? entry.belongs_to(*run_) : owns_unknown_(entry);
}

std::vector<StoredEntry> StorageView::entries() const {
  std::vector<StoredEntry> all = reader_->read_all();
  std::erase_if(all, [&](const StoredEntry& entry) { return !owns(entry); });
  return all;
}

std::optional<StoredEntry> StorageView::entry_of(const std::string& name) const {
  const std::optional<int64_t> step = step_named(name);
  if (!step) {
    return is_absent(path_ / name) ? std::nullopt : std::optional(StoredEntry{.name = name});
  }
  const std::string longer = run_ ? name_with_run(name, run_->branch_at(*step)) : name;
  for (const std::string& candidate : {longer, name, ready_name(longer), ready_name(name)}) {
    if (auto entry = reader_->read(candidate); entry && owns(*entry)) {
      return entry;
    }
  }
  return std::nullopt;
}

std::string StorageView::with_site_name(int site, const std::string& message) const {
  return site_count() > 1 ? fmt::format("on {}, {}", names_[site], message) : message;
}

void StorageView::read_on_leaders(const std::function<void()>& read) const {
  try {
    with_synced_errors(*group_, [&] {
      if (is_leader()) {
        read();
      }
    });
  } catch (const parallel::RankError& error) {
    if (error.status() != ExitStatus::failed || std::ssize(error.causes()) == site_count()) {
      throw;
    }
  }
}

std::vector<std::string> StorageView::names(std::string_view prefix) const {
  std::vector<std::string> mine;
  read_on_leaders([&] { mine = names_in(path_); });
  std::erase_if(mine, [&](const std::string& name) { return !name.starts_with(prefix); });
  return gather_union(mine, *group_);
}

std::vector<int64_t> StorageView::steps() const {
  std::vector<int64_t> mine;
  read_on_leaders([&] {
    for (const StoredEntry& entry : entries()) {
      if (!entry.is_ready) {
        mine.push_back(entry.step);
      }
    }
  });
  return gather_union(mine, *group_);
}

// Of the ranks that share a folder, only one can make an entry of a given name in it. It leaves its rank
// there.
std::vector<int> first_rank_sharing_folder(const std::filesystem::path& path, parallel::Communicator& group) {
  const std::filesystem::path probe = path / (".probe-" + broadcast_text(group, 0, random_id()));
  bool is_creator = false;
  FirstError().attempt([&] {
    make_folder(path);
    make_new_folder(probe);
    is_creator = true;
    make_new_folder(probe / std::to_string(group.rank()));
  });
  barrier(group);
  std::string creator = std::to_string(group.rank());
  FirstError().attempt([&] { creator = names_in(probe).at(0); });
  const std::vector<std::string> creators = gather_text(group, creator);
  if (is_creator) {
    remove_tree(probe);
  }

  std::map<std::string, int> firsts;
  std::vector<int> sharers(creators.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    sharers[rank] = firsts.try_emplace(creators[rank], rank).first->second;
  }
  return sharers;
}

}  // namespace braid::checkpoints
