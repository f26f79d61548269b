// The names of the entries in one folder of checkpoints, and the run that each belongs to. Nothing here
// communicates.
#pragma once

#include <optional>

#include "checkpoints/format/manifest.h"
#include "support/files.h"

namespace braid::checkpoints {

inline constexpr std::string_view step_prefix = "step-";
/// These start the names of a checkpoint that has been set aside, which no resume takes and nothing prunes,
/// and of the mark of a `Rewind`.
inline constexpr std::string_view aside_prefix = "set-aside-";
inline constexpr std::string_view rewind_prefix = ".rewound-";

/// "step-00000200"
std::string step_name(int64_t step);
std::optional<int64_t> step_named(std::string_view name);
/// A new name under which to set that entry aside.
std::string aside_name(const std::string& name);

/// A name with the id of its run's branch at the end. A checkpoint uses it when another run's checkpoint
/// already has its `step_name`.
std::string name_with_run(const std::string& name, const std::string& branch_id);
/// The two parts again. The second is empty if the name has no run.
std::pair<std::string, std::string> split_off_run(const std::string& name);
/// The step in a name of either form.
inline std::optional<int64_t> step_of_entry(const std::string& name) {
  return step_named(split_off_run(name).first);
}

/// Two-phase commit: prefixes the name of a checkpoint that is durable on this site, until all sites are
/// ready.
inline constexpr std::string_view ready_prefix = ".ready-";

inline std::string ready_name(const std::string& name) { return std::string(ready_prefix) + name; }

/// A checksum of the main training settings among a job's keys, except those that are known only once it has
/// started.
std::string settings_digest(const std::map<std::string, std::string>& job);

/// One site's part of one checkpoint.
struct StoredEntry {
  enum class State { intact, damaged, unreadable, private_to_another_user };

  std::string name;
  int64_t step = 0;
  bool is_ready = false;
  State state = State::damaged;  ///< Of its manifest.
  /// The rest is from the manifest. If that is not intact, a branch id in the name serves as the run's id.
  Run run;
  std::string save;
  int64_t time = 0;
  std::string settings;  ///< The `settings_digest`.
  std::string output_dir;

  /// Only for a manifest without a run id (see legacy_runs.h): an id that is derived from what it trains, and
  /// one from its model and its folders, which stays the same when a resume changes a setting.
  std::string derived_run;
  std::string lineage;

  bool has_known_owner() const { return state == State::intact || !run.id.empty(); }
  bool belongs_to(const Run& owner) const {
    if (!run.id.empty()) {
      return run.branch_at(step) == owner.branch_at(step);
    }
    return state == State::intact && owner.adopted.contains(save) && owner.branch_at(step) == owner.id;
  }
};

/// What one site's folder holds.
struct SiteListing {
  std::string name;
  std::vector<StoredEntry> entries;  ///< Only those with a known owner.
  std::vector<std::string> marks;    ///< The names of its rewind marks.
};

/// Reads a folder's entries, and caches each manifest until its file changes.
class EntryReader {
 public:
  explicit EntryReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Empty if it is absent, or that is no checkpoint's name. In a bucket, a folder without a manifest is a
  /// draft, and counts as absent. They throw if a bucket does not answer.
  std::optional<StoredEntry> read(const std::string& name);
  std::vector<StoredEntry> read_all();

 private:
  std::optional<StoredEntry> read(const std::string& name, const std::optional<FileStamp>& stamp);

  std::filesystem::path folder_;
  std::map<std::string, std::pair<FileStamp, StoredEntry>> known_;
};

}  // namespace braid::checkpoints
