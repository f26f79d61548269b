#include "checkpoints/storage/collect.h"

#include "checkpoints/storage/replication.h"
#include "parallel/comm/agreement.h"
#include "support/machine.h"

namespace braid::checkpoints {

namespace fs = std::filesystem;

void collect(const CheckpointInfo& found, const StorageView& storage, const fs::path& target) {
  const std::string name = step_name(found.manifest.progress.step);
  inherit_privacy(found, storage, target);
  std::unique_ptr<Folder> folder;
  fs::path draft;
  on_first_rank(storage.group(), [&] {
    if (fs::exists(target / name)) {
      throw bad_input("{} exists already; name another folder", (target / name).string());
    }
    folder = std::make_unique<Folder>(target, Lease::Terms{random_id()});
    draft = folder->begin_draft();
  });
  copy_to_draft(found, storage, folder.get(), draft);
  on_first_rank(storage.group(), [&] { folder->publish(draft, name); });
}

void copy_to_draft(const CheckpointInfo& found, const StorageView& storage, const Folder* folder,
                   const fs::path& draft) {
  std::vector<ShardTransfer> transfers;
  transfers.reserve(found.holders.size());
  for (int shard = 0; shard < std::ssize(found.holders); ++shard) {
    transfers.push_back({shard, storage.leader_of(found.holders[shard].front()), 0});
  }
  const fs::path target = folder != nullptr ? folder->path() / draft : fs::path();
  transfer_shards(transfers, found.manifest.shards, {found.folder_in(storage), target}, storage.group());
  with_synced_errors(storage.group(), [&] {
    if (folder == nullptr) {
      return;
    }
    folder->add(draft, manifest_name, to_json(found.manifest));
    if (found.is_kept_permanently) {
      folder->add(draft, keep_mark, "");
    }
    if (found.validation) {
      folder->add(draft, validation_name, to_json(*found.validation));
    }
    folder->seal(draft);
  });
}

}  // namespace braid::checkpoints
