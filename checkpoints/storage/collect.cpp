#include "checkpoints/storage/collect.h"

#include <algorithm>

#include "checkpoints/storage/replication.h"
#include "parallel/comm/agreement.h"
#include "support/machine.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

// Any rank can reach a bucket, so each shard is uploaded by a rank that has it and has the least to do.
std::vector<ShardTransfer> plan_copy(const CheckpointInfo& found, const StorageView& storage,
                                     bool is_upload) {
  std::vector<ShardTransfer> transfers;
  std::vector<int64_t> load(storage.group().size());
  for (int shard = 0; shard < std::ssize(found.holders); ++shard) {
    int sender = storage.leader_of(found.holders[shard].front());
    for (int rank = 0; is_upload && rank < std::ssize(load); ++rank) {
      if (load[rank] < load[sender] && std::ranges::count(found.holders[shard], storage.site_of(rank)) > 0) {
        sender = rank;
      }
    }
    load[sender] += found.manifest.shards[shard].bytes;
    transfers.push_back({.shard = shard, .from = sender, .to = is_upload ? sender : 0});
  }
  return transfers;
}

}  // namespace

void collect(const CheckpointInfo& found, const StorageView& storage, const fs::path& target) {
  const std::string name = step_name(found.manifest.progress.step);
  inherit_privacy(found, storage, target);
  std::unique_ptr<Folder> folder;
  const fs::path draft = ask_first_rank(storage.group(), [&] {
    if (is_present(is_in_bucket(target) ? target / name / manifest_name : target / name)) {
      throw bad_input("{} exists already; name another folder", (target / name).string());
    }
    folder = open_folder(target, {.job = random_id()});
    return folder->begin_draft(name);
  });
  copy_to_draft(found, storage, {.folder = folder.get(), .path = target, .draft = draft});
  on_first_rank(storage.group(), [&] { folder->publish(draft, name); });
}

void copy_to_draft(const CheckpointInfo& found, const StorageView& storage, const DraftTarget& target) {
  transfer_shards(plan_copy(found, storage, is_in_bucket(target.path)), found.manifest.shards,
                  {found.folder_in(storage), target.path / target.draft}, storage.group());
  with_synced_errors(storage.group(), [&] {
    if (target.folder == nullptr) {
      return;
    }
    target.folder->add(target.draft, manifest_name, to_json(found.manifest));
    for (const auto& [file, text] : found.annotations()) {
      target.folder->add(target.draft, file, text);
    }
    target.folder->seal(target.draft);
  });
}

}  // namespace braid::checkpoints
