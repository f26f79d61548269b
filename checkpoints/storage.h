#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "parallel/comm/communicator.h"

namespace braid {

/// Where a group of ranks has checkpoints. A *site* is a folder, with the ranks that see it. Shared storage
/// is one site, and node-local storage has one for each node. The first rank of a site leads it.
class Storage {
 public:
  /// `path` is this rank's name for its folder. The group must outlive the storage.
  static Storage shared(std::filesystem::path path, Communicator& group);
  /// `nodes` is by rank.
  static Storage on_nodes(std::filesystem::path path, const std::vector<std::string>& nodes,
                          Communicator& group);

  const std::filesystem::path& path() const { return path_; }
  /// This site's part of a checkpoint, which a kill may have left under its `ready_name`.
  std::filesystem::path folder_of(const std::string& name) const;
  Communicator& group() const { return *group_; }

  int site_count() const { return static_cast<int>(names_.size()); }
  int site_of(int rank) const { return sites_[rank]; }
  int own_site() const { return site_of(group_->rank()); }
  int leader_of(int site) const { return ranks_[site].front(); }
  bool is_leader() const { return leader_of(own_site()) == group_->rank(); }
  /// The rank of a site that sees to item `index` of some work, so that all get a like amount.
  int rank_for(int site, int64_t index) const { return ranks_[site][index % std::ssize(ranks_[site])]; }

  const std::string& name_of(int site) const { return names_[site]; }
  /// Says whose folder a message is about, if there are several.
  std::string placed(int site, const std::string& message) const;

  /// The names in all the sites' folders that start with `prefix`, sorted, and each once. Collective.
  std::vector<std::string> names(std::string_view prefix) const;
  /// Those that are a `step_name`, as steps, oldest first. Collective.
  std::vector<int64_t> steps() const;

 private:
  std::filesystem::path path_;
  Communicator* group_ = nullptr;
  std::vector<int> sites_;  // By rank.
  std::vector<std::vector<int>> ranks_;
  std::vector<std::string> names_;
};

/// In front of the name of a checkpoint that is durable on one site, while the other sites are waited for.
inline constexpr std::string_view ready_prefix = ".ready-";

inline std::string ready_name(const std::string& name) { return std::string(ready_prefix) + name; }

/// "step-00000200"
std::string step_name(int64_t step);
std::optional<int64_t> step_named(std::string_view name);

}  // namespace braid
