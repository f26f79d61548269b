#include "checkpoints/storage/store.h"

#include <algorithm>
#include <ranges>

#include "checkpoints/format/shards.h"
#include "checkpoints/storage/collect.h"
#include "checkpoints/storage/disk_folder.h"
#include "checkpoints/storage/replication.h"
#include "support/first_error.h"
#include "support/machine.h"
#include "support/stopwatch.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

// For a draft on a disk that is no new checkpoint.
std::string no_name(Folder& /*folder*/) { return ""; }

// Listing each folder on the way makes an NFS client forget what it had cached of them.
bool wait_until_visible(const fs::path& root, const fs::path& entry) {
  for (const Stopwatch waited; waited.seconds() < 2;
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    if (std::error_code ignored; fs::exists(root / entry, ignored)) {
      return true;
    }
    fs::path folder = root;
    for (const fs::path& part : entry) {
      FirstError().attempt([&] { names_in(std::exchange(folder, folder / part)); });
    }
  }
  return false;
}

// Gives every rank the size and checksum of each shard.
std::vector<Manifest::Shard> gather_shards(const WrittenShard& mine, const std::vector<int>& writers,
                                           int64_t step, parallel::Communicator& group) {
  for (const std::string& tensor : gather_text(group, mine.non_finite)) {
    if (tensor.empty()) {
      continue;
    }
    throw NonFiniteState(
        fmt::format("step {} left non-finite or overflowing values in {}, so it is not saved; earlier "
                    "checkpoints are untouched. Lower optimizer.lr",
                    step, tensor.substr(0, tensor.rfind('@'))));
  }
  const std::vector<std::string> checksums = gather_text(group, mine.checksum);
  const auto sizes = gather_numbers(group, {static_cast<double>(mine.bytes)});
  std::vector<Manifest::Shard> shards;
  shards.reserve(writers.size());
  for (const int rank : writers) {
    shards.push_back({shard_name(rank), static_cast<int64_t>(sizes[rank][0]), checksums[rank]});
  }
  return shards;
}

}  // namespace

Store::Store(StorageView storage, int replicas, const LeaseTerms& terms)
    : storage_(std::move(storage)), group_(storage_.group()), replicas_(replicas) {
  FirstError disk_error;
  with_synced_errors(group_, [&] {
    try {
      if (storage_.is_leader()) {
        folder_ = open_folder(storage_.path(), terms);
      }
    } catch (const Error& error) {
      if (error.status() != ExitStatus::failed && dynamic_cast<const Unreadable*>(&error) == nullptr) {
        throw;
      }
      disk_error.attempt([] { throw; });
    }
  });
  try {
    with_synced_errors(group_, [&] { disk_error.rethrow(); });
  } catch (const parallel::RankError& error) {
    if (!exclude(error)) {
      throw;
    }
  }
  if (!is_in_bucket(storage_.path())) {
    with_draft(no_name,
               [&](const fs::path& draft, const std::string& /*name*/) { check_ranks_share(draft); });
    return;
  }
  with_synced_errors(group_, [&] {
    if (!is_folder(storage_.path())) {
      throw bad_input(
          "{} on {} is not the bucket that rank 0 sees; give every node the same AWS_ENDPOINT_URL",
          storage_.path().string(), node_name());
    }
  });
}

// If any site finished the final rename, all sites were ready, so the checkpoint is committed.
void Store::open_run(const Run& run) {
  storage_ = storage_.of_run(run);
  const std::vector<int64_t> committed = storage_.steps();
  wherever_possible([&](Folder& folder) {
    for (const StoredEntry& entry : storage_.entries()) {
      if (!entry.is_ready || !entry.has_known_owner()) {
        continue;
      }
      const std::string name = entry.name.substr(ready_prefix.size());
      if (std::ranges::binary_search(committed, entry.step) && !folder.has(name)) {
        folder.rename(entry.name, name);
      }
      folder.discard(entry.name);
    }
  });
}

std::set<int> Store::excluded_sites() const {
  const auto sites = std::views::keys(excluded_);
  return {sites.begin(), sites.end()};
}

// A job that has been taken over must stop, and not go on in the folders that it still holds.
bool Store::exclude(const parallel::RankError& error) {
  std::map<int, std::string> excluded = excluded_;
  for (const auto& [rank, cause] : error.causes()) {
    excluded.try_emplace(storage_.site_of(rank), cause);
  }
  if (std::ssize(excluded) == storage_.site_count() || on_any_rank(group_, is_taken_over())) {
    return false;
  }
  excluded_ = std::move(excluded);
  return true;
}

void Store::exclude_leaving_sites(const std::set<int>& sites) {
  for (const int site : sites) {
    excluded_[site] = "it is leaving";
  }
}

// A site without free space stays excluded, or each save would first fail there.
void Store::readmit_sites_with_room(const ShardBuffers& buffers) {
  if (excluded_.empty()) {
    return;
  }
  double bytes = 0;
  for (const at::Tensor& run : buffers) {
    bytes += static_cast<double>(run.nbytes());
  }
  const double share = sum_of(group_, {bytes})[0] * std::min(1.0, 1.0 * replicas_ / storage_.site_count());
  std::error_code ignored;
  const bool has_room = folder_ && static_cast<double>(fs::space(storage_.path(), ignored).available) > share;
  const auto answers = gather_numbers(group_, {has_room ? 1.0 : 0.0});
  std::erase_if(excluded_, [&](const auto& site) { return answers[storage_.leader_of(site.first)][0] > 0; });
}

void Store::avoiding_failed_sites(const std::function<void()>& work) {
  while (true) {
    try {
      return work();
    } catch (const parallel::RankError& error) {
      const size_t before = excluded_.size();
      if (!exclude(error) || excluded_.size() == before) {
        throw;
      }
    }
  }
}

Folder& Store::leased_folder() {
  if (!folder_) {
    throw failure("{}", excluded_.at(storage_.own_site()));
  }
  return *folder_;
}

void Store::on_leaders(const std::function<void(Folder&)>& work) {
  with_synced_errors(group_, [&] {
    if (folder_ && !is_excluded()) {
      work(*folder_);
    }
  });
}

// On excluded sites too, as a full disk can still rename and delete.
void Store::wherever_possible(const std::function<void(Folder&)>& work) {
  try {
    with_synced_errors(group_, [&] {
      if (folder_) {
        work(*folder_);
      }
    });
  } catch (const parallel::RankError& error) {
    if (!exclude(error)) {
      throw;
    }
  }
}

// Whatever is left of the draft afterwards is deleted, so that a failure frees its disk space. Only the
// leaders of sites that are not excluded have a name.
void Store::with_draft(const std::function<std::string(Folder&)>& choose_name,
                       const std::function<void(const fs::path&, const std::string&)>& work) {
  avoiding_failed_sites([&] {
    fs::path draft;
    std::string name;
    const auto drop = [&] {
      if (folder_ && !draft.empty()) {
        folder_->drop_draft(draft);
      }
    };
    try {
      on_leaders([&](Folder& folder) {
        // A folder that has been deleted and made again must not seem to have missed a rewind.
        for (const std::string& mark : rewind_marks_) {
          folder.mark(mark);
        }
        name = choose_name(folder);
        draft = folder.begin_draft(name);
      });
      work(gather_text(group_, draft)[storage_.leader_of(storage_.own_site())], name);
    } catch (const AgreedError&) {
      drop();
      throw;
    }
    drop();
  });
}

void Store::check_ranks_share(const fs::path& draft) try {
  with_synced_errors(group_, [&] {
    if (is_excluded() || wait_until_visible(storage_.path(), draft)) {
      return;
    }
    const bool is_shared = storage_.name_of(storage_.own_site()).empty();
    throw bad_input(
        "{} on {} is not the folder that rank {} sees. {}", storage_.path().string(), node_name(),
        storage_.leader_of(storage_.own_site()),
        is_shared
            ? R"(It must be shared by all ranks; without such a folder, set checkpoint.storage = "node-local")"
            : "The ranks of a node must share one; if they are on different nodes, set BRAID_NODE");
  });
} catch (const parallel::RankError& error) {
  throw AgreedError(error.status(), error.what());  // No disk is at fault.
}

int64_t Store::save(Manifest manifest, const parallel::Layout& layout, const ShardBuffers& buffers,
                    bool keeps_permanently) {
  manifest.id = broadcast_text(group_, 0, random_id());
  manifest.run = storage_.run().value_or(Run());
  manifest.is_node_local = storage_.site_count() > 1;
  for (const ParameterSpec& parameter : layout.spec().parameters) {
    manifest.shapes[parameter.name] = parameter.shape;
  }
  const std::vector<int> writers = layout.plan().working_ranks();
  std::optional<ShardImage> image;
  if (layout.plan().uses(group_.rank())) {
    image.emplace(manifest, layout, group_.rank(), buffers);
  }

  readmit_sites_with_room(buffers);
  const auto choose_name = [&](Folder& folder) {
    clear_step(folder, manifest.progress.step);
    return free_name(folder, manifest.progress.step);
  };
  with_draft(choose_name, [&](const fs::path& draft, const std::string& name) {
    const fs::path here = storage_.path() / draft;
    WrittenShard mine;
    with_synced_errors(group_, [&] {
      if (image) {
        mine = image->write(is_excluded() ? std::nullopt : std::optional(here / shard_name(group_.rank())));
      }
    });
    manifest.shards = gather_shards(mine, writers, manifest.progress.step, group_);
    transfer_shards(plan_replication(writers, replicas_, storage_, excluded_sites()), manifest.shards,
                    {.target = here, .own_shard = image ? &*image : nullptr}, group_);
    on_leaders([&](Folder& folder) {
      for (size_t shard = 0; shard < writers.size(); ++shard) {
        manifest.shards[shard].pieces = owned_pieces(manifest, layout, writers[shard]);
      }
      folder.add(draft, manifest_name, to_json(manifest));
      if (keeps_permanently) {
        folder.add(draft, keep_mark, "");
      }
      folder.seal(draft);
    });
    commit(draft, name);
  });
  return manifest.bytes();
}

std::string Store::long_name(int64_t step) const {
  return name_with_run(step_name(step), storage_.run().value_or(Run()).branch_at(step));
}

std::string Store::free_name(const Folder& folder, int64_t step) const {
  const std::string name = step_name(step);
  return folder.has(name) || folder.has(ready_name(name)) ? long_name(step) : name;
}

// If its manifest names no run, it would otherwise be taken for one of the checkpoints that it is put beside.
std::string Store::replica_name(const Folder& folder, const CheckpointInfo& found) const {
  const int64_t step = found.manifest.progress.step;
  return found.manifest.run.id.empty() ? long_name(step) : free_name(folder, step);
}

// Only a save that was reported as failed, or one that is damaged, can have left a checkpoint of the step.
void Store::clear_step(Folder& folder, int64_t step) const {
  const auto old = storage_.entry_of(step_name(step));
  if (!old || !old->has_known_owner()) {
    return;
  }
  if (old->is_ready) {
    folder.discard(old->name);
  } else {
    folder.rename(old->name, aside_name(step_name(step)));
  }
}

// A two-phase commit, as several sites cannot rename at once: each first gives its part a durable
// `ready_name`, which readers do not list.
void Store::commit(const fs::path& draft, const std::string& name) {
  if (storage_.site_count() == 1) {
    return on_leaders([&](Folder& folder) { folder.publish(draft, name); });
  }
  try {
    on_leaders([&](Folder& folder) { folder.publish(draft, ready_name(name)); });
  } catch (const AgreedError&) {
    if (!name.empty()) {
      FirstError().attempt([&] { folder_->discard(ready_name(name)); });
    }
    throw;
  }
  // The checkpoint is committed once any site has done this rename.
  wherever_possible([&](Folder& folder) {
    if (!name.empty()) {
      folder.rename(ready_name(name), name);
    }
  });
}

void Store::copy_from(const StorageView& source, const CheckpointInfo& found) {
  const auto choose_name = [&](Folder& folder) {
    clear_step(folder, found.manifest.progress.step);
    return replica_name(folder, found);
  };
  with_draft(choose_name, [&](const fs::path& draft, const std::string& name) {
    copy_to_draft(found, source, {.folder = folder_.get(), .path = storage_.path(), .draft = draft});
    commit(draft, name);
  });
}

void Store::annotate(int64_t step, const std::string& file, const std::string& text) {
  avoiding_failed_sites([&] {
    on_leaders([&](Folder& folder) {
      if (const auto entry = storage_.entry_of(step_name(step)); entry && entry->has_known_owner()) {
        folder.annotate(entry->name, file, text);
      }
    });
  });
}

int Store::repair(const CheckpointInfo& found) {
  const auto is_in_order = [&](int each) {
    return excluded_.contains(each) ||
           (found.manifest_sites.contains(each) &&
            std::ranges::count(found.faults, each, &CheckpointInfo::Fault::site) == 0);
  };
  std::vector<ShardTransfer> transfers = plan_repair(found, replicas_, storage_, excluded_sites());
  if (transfers.empty() && std::ranges::all_of(std::views::iota(0, storage_.site_count()), is_in_order)) {
    return 0;
  }

  const int site = storage_.own_site();
  with_draft(no_name, [&](const fs::path& draft, const std::string& /*name*/) {
    transfers = plan_repair(found, replicas_, storage_, excluded_sites());
    transfer_shards(transfers, found.manifest.shards, {found.folder_in(storage_), storage_.path() / draft},
                    group_);
    on_leaders([&](Folder& folder) {
      if (!found.manifest_sites.contains(site)) {
        folder.add(draft, manifest_name, to_json(found.manifest));
      }
      for (const auto& [file, text] : found.annotations()) {
        folder.add(draft, file, text);
      }
      folder.seal(draft);
    });
    // The copies are all durable by now, so a site that fails from here on is no reason to start again.
    wherever_possible([&](Folder& any_folder) {
      if (is_excluded()) {
        return;
      }
      auto& folder = dynamic_cast<DiskFolder&>(any_folder);  // An intact checkpoint on one site is in order.
      const std::string name =
          found.entries[site].empty() ? replica_name(folder, found) : found.entries[site];
      const std::string aside = aside_name(found.name);
      if (found.rival_sites.contains(site)) {
        folder.rename(name, aside);
      }
      for (const CheckpointInfo::Fault& fault : found.faults) {
        if (fault.site == site) {
          folder.set_aside(name, fault.file, aside);
        }
      }
      folder.merge(draft, name);
    });
  });
  return static_cast<int>(transfers.size());
}

std::string Store::set_aside(int64_t step) {
  std::string aside = broadcast_text(group_, 0, aside_name(step_name(step)));
  with_synced_errors(group_, [&] {
    const auto entry = storage_.is_leader() ? storage_.entry_of(step_name(step)) : std::nullopt;
    if (entry) {
      leased_folder().rename(entry->name, aside);
    }
  });
  return aside;
}

int Store::follow_rewind(const Rewind& rewind, const Run& run, bool sets_aside) {
  const fs::path& path = storage_.path();
  int count = 0;
  with_synced_errors(group_, [&] {
    if (!sets_aside || !storage_.is_leader() || !is_absent(path / rewind.name) ||
        !is_absent(path / rewind.mark())) {
      return;
    }
    for (const StoredEntry& entry : storage_.entries()) {
      const bool is_of_run = entry.run.id == run.id || entry.belongs_to(run);
      if (!is_of_run || entry.step <= rewind.last_kept_step()) {
        continue;
      }
      leased_folder().rename(entry.name, aside_name(step_name(entry.step)));
      ++count;
    }
  });
  wherever_possible([&](Folder& folder) { folder.mark(rewind.mark()); });
  rewind_marks_.push_back(rewind.mark());
  return static_cast<int>(largest_of(group_, {static_cast<double>(count)})[0]);
}

}  // namespace braid::checkpoints
