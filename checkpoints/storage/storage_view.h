// A read-only view of the checkpoints on shared or node-local storage.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoints/storage/entries.h"
#include "parallel/comm/communicator.h"

namespace braid::checkpoints {

/// Where a group of ranks has checkpoints. A *site* is a folder, with the ranks that see it. Shared storage
/// is one site, and node-local storage has one for each node. The first rank of a site leads it.
///
/// A storage shows all runs' checkpoints under their plain names, until `of_run` narrows it to one.
class StorageView {
 public:
  /// `path` is this rank's name for its folder. The group must outlive the storage.
  static StorageView shared(std::filesystem::path path, parallel::Communicator& group);
  /// `nodes` is by rank. A bucket is always one site.
  static StorageView on_nodes(std::filesystem::path path, const std::vector<std::string>& nodes,
                              parallel::Communicator& group);

  /// Nodes that prove to see the same folder are one site. Collective.
  static StorageView detected(std::filesystem::path path, const std::vector<std::string>& nodes,
                              parallel::Communicator& group);

  /// The same folders, with only that run's checkpoints. One whose manifest cannot be read counts as the
  /// run's only where that is likely. Collective.
  StorageView of_run(Run run) const;
  /// The same, with all or none of the unreadable ones. It does not communicate.
  StorageView of_run(Run run, bool owns_unknown) const;

  /// A copy that shares no state. `group` has the same ranks, on that thread's channel.
  StorageView for_another_thread(parallel::Communicator& group) const;

  const std::filesystem::path& path() const { return path_; }
  const std::optional<Run>& run() const { return run_; }
  parallel::Communicator& group() const { return *group_; }

  int site_count() const { return static_cast<int>(names_.size()); }
  int site_of(int rank) const { return sites_[rank]; }
  int own_site() const { return site_of(group_->rank()); }
  int leader_of(int site) const { return ranks_[site].front(); }
  bool is_leader() const { return leader_of(own_site()) == group_->rank(); }
  /// The rank of a site that handles item `index` of some work, so that the load is even.
  int rank_for(int site, int64_t index) const { return ranks_[site][index % std::ssize(ranks_[site])]; }

  const std::string& name_of(int site) const { return names_[site]; }
  /// Prefixes the message with the site's name, if there are several sites.
  std::string with_site_name(int site, const std::string& message) const;

  /// The names in all the sites' folders that start with `prefix`, sorted, and each once. Collective.
  std::vector<std::string> names(std::string_view prefix) const;
  /// The steps of the checkpoints on any site, oldest first. Collective.
  std::vector<int64_t> steps() const;

  /// Has each site's leader run `read`. Of several sites, one whose disk fails is skipped, as the others'
  /// manifests show what it should hold. Collective.
  void read_on_leaders(const std::function<void()>& read) const;

  /// The checkpoints in this site's folder.
  std::vector<StoredEntry> entries() const;
  /// This site's part of a checkpoint, which a kill may have left under its `ready_name`.
  std::optional<StoredEntry> entry_of(const std::string& name) const;

 private:
  bool owns(const StoredEntry& entry) const;

  std::filesystem::path path_;
  parallel::Communicator* group_ = nullptr;
  std::vector<int> sites_;  // By rank.
  std::vector<std::vector<int>> ranks_;
  std::vector<std::string> names_;
  std::optional<Run> run_;
  std::function<bool(const StoredEntry&)> owns_unknown_;
  std::shared_ptr<EntryReader> reader_;
};

/// For each rank, the first rank that sees the same folder at its own `path`, which is created if necessary.
/// A rank that cannot write there counts as alone. Collective.
std::vector<int> first_rank_sharing_folder(const std::filesystem::path& path, parallel::Communicator& group);

}  // namespace braid::checkpoints
