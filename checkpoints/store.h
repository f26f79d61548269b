#pragma once

#include "checkpoints/folder.h"
#include "checkpoints/inspection.h"
#include "checkpoints/snapshot.h"

namespace braid {

/// The start of the name of a folder that has been set aside.
inline constexpr std::string_view aside_prefix = "set-aside-";

/// A state has values that are not finite, so it is not saved.
class Ruined : public AgreedError {
 public:
  explicit Ruined(const std::string& message) : AgreedError(ExitStatus::failed, message) {}
};

/// A job's hold on a storage, and all that it writes there. Every call that is not const is collective, and
/// an error on any rank is thrown on all, as an `AgreedError`. None harms a checkpoint that was complete.
class Store {
 public:
  /// Takes each site's lease, and checks that its ranks do see one folder. Each shard is to be on so many
  /// sites, or on all if there are fewer.
  Store(Storage storage, int replicas, const Lease::Terms& terms);

  const Storage& storage() const { return storage_; }
  int replicas() const { return replicas_; }
  /// As far as this rank knows. Any thread may ask.
  bool is_taken_over() const { return folder_ && folder_->is_taken_over(); }

  /// Returns once all the replicas are durable, with the size of one. The manifest's id, shapes and shards
  /// are filled in here.
  int64_t save(Manifest manifest, const Layout& layout, const Runs& runs, bool keeps_for_good);

  /// Brings a whole checkpoint back to its number of replicas, with a manifest on each site, and sets aside
  /// what is damaged. Copies on `leaving` sites do not count. Returns how many shards it has copied.
  int mend(const Found& found, const std::set<int>& leaving = {});

  struct Retention {
    int64_t count = 1;  ///< Of the newest.
    int64_t every = 0;  ///< Multiples of this stay too, as do those that have the `keep_mark`.
  };

  /// Deletes checkpoints from before `newest`, which must be complete.
  void prune(int64_t newest, Retention retention);

  /// Returns the name that the checkpoint now has.
  std::string set_aside(int64_t step);

  /// A *rewind* is a user's going back to a step, which gives up all that came after. Each site has a mark
  /// for those that it knows of, so that a node that was away cannot bring back what was given up.
  std::vector<std::string> rewinds();
  std::string new_rewind(int64_t step);
  /// Marks each site that has missed it, perhaps after setting aside what it gave up. Returns the most
  /// checkpoints that any set aside.
  int follow_rewind(const std::string& rewind, bool sets_aside);

 private:
  void on_leaders(const std::function<void(Folder&)>& work);
  void with_draft(const std::function<void(const std::filesystem::path&)>& work);
  void check_ranks_share(const std::filesystem::path& draft);
  void settle_unfinished_commits();
  void commit(const std::filesystem::path& draft, const std::string& name);

  Storage storage_;
  Communicator& group_;
  int replicas_;
  std::unique_ptr<Folder> folder_;  // On leaders.
  std::vector<std::string> followed_rewinds_;
};

}  // namespace braid
