// Writes checkpoints: the save and its commit, repair of replicas, and rewinds. `Store::prune` is in
// retention.cpp. A `StorageView` only reads.
#pragma once

#include "checkpoints/format/snapshot.h"
#include "checkpoints/storage/catalog.h"
#include "checkpoints/storage/folder.h"
#include "checkpoints/storage/inspection.h"
#include "parallel/comm/agreement.h"

namespace braid::checkpoints {

/// A state has values that are not finite, so it is not saved.
class NonFiniteState : public AgreedError {
 public:
  explicit NonFiniteState(const std::string& message) : AgreedError(ExitStatus::failed, message) {}
};

/// A job's write access to a storage: saving, committing, repairing and pruning checkpoints. Every call that
/// is not const is collective, and an error on any rank is thrown on all, as an `AgreedError`. None harms a
/// checkpoint that was complete, or touches another run's.
///
/// A site whose disk fails is *excluded*, and the work is done again without it. That is an error only if no
/// site would be left.
class Store {
 public:
  /// Takes each site's lease, and checks that its ranks do see one folder. Each shard is to be on `replicas`
  /// sites, or on all if there are fewer.
  Store(StorageView storage, int replicas, const LeaseTerms& terms);

  /// Narrows the storage to a run, which all later calls are about, and completes or rolls back its
  /// unfinished commits.
  void open_run(const Run& run);

  const StorageView& storage() const { return storage_; }
  int replicas() const {
    return std::min(replicas_, storage_.site_count() - static_cast<int>(excluded_.size()));
  }
  /// The excluded sites, each with the cause.
  const std::map<int, std::string>& excluded() const { return excluded_; }
  /// As far as this rank knows. Any thread may ask.
  bool is_taken_over() const { return folder_ && folder_->is_taken_over(); }

  /// Returns once all the replicas are durable, with the size of one. The manifest's id, shapes and shards
  /// are filled in here. Excluded sites that have room are tried again.
  int64_t save(Manifest manifest, const parallel::Layout& layout, const ShardBuffers& buffers,
               bool keeps_permanently);

  /// Copies a complete checkpoint from another storage of the same group. This one must have a single site.
  void copy_from(const StorageView& source, const CheckpointInfo& found);

  /// Adds a small file, such as the `keep_mark`, to a checkpoint on each site that has it.
  void annotate(int64_t step, const std::string& file, const std::string& text);

  /// Brings an intact checkpoint back to its number of replicas, with a manifest on each site, and sets aside
  /// what is damaged. Returns how many shards it has copied.
  int repair(const CheckpointInfo& found);
  /// Excludes sites that are about to leave the job, so that `repair` moves their shards.
  void exclude_leaving_sites(const std::set<int>& sites);

  /// Deletes the checkpoints from before `newest` that the policy does not keep. `newest` must be complete.
  void prune(int64_t newest, const RetentionPolicy& policy);

  /// Returns the name that the checkpoint now has. It throws if any site keeps it under the old one.
  std::string set_aside(int64_t step);

  /// Marks each site that has missed a rewind of `run`, and with `sets_aside` first sets aside the abandoned
  /// checkpoints. Returns the most checkpoints that any set aside.
  int follow_rewind(const Rewind& rewind, const Run& run, bool sets_aside);

 private:
  bool is_excluded() const { return excluded_.contains(storage_.own_site()); }
  std::set<int> excluded_sites() const;
  bool exclude(const parallel::RankError& error);
  void readmit_sites_with_room(const ShardBuffers& buffers);
  void avoiding_failed_sites(const std::function<void()>& work);

  Folder& leased_folder();
  void on_leaders(const std::function<void(Folder&)>& work);
  void wherever_possible(const std::function<void(Folder&)>& work);
  void with_draft(
      const std::function<std::string(Folder&)>& choose_name,
      const std::function<void(const std::filesystem::path& draft, const std::string& name)>& work);
  void check_ranks_share(const std::filesystem::path& draft);
  void clear_step(Folder& folder, int64_t step) const;
  std::string long_name(int64_t step) const;
  std::string free_name(const Folder& folder, int64_t step) const;
  std::string replica_name(const Folder& folder, const CheckpointInfo& found) const;
  void commit(const std::filesystem::path& draft, const std::string& name);

  StorageView storage_;
  parallel::Communicator& group_;
  int replicas_;
  std::unique_ptr<Folder> folder_;  // On leaders that have their lease.
  std::map<int, std::string> excluded_;
  std::vector<std::string> rewind_marks_;
};

}  // namespace braid::checkpoints
