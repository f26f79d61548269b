#include "checkpoints/store.h"

#include <algorithm>

#include "checkpoints/replicas.h"
#include "checkpoints/shards.h"
#include "parallel/comm/agreement.h"
#include "support/first_error.h"
#include "support/machine.h"
#include "support/stopwatch.h"
#include "support/text.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view rewind_prefix = ".rewound-";

std::string aside_name(const std::string& name) {
  return fmt::format("{}{}-{}", aside_prefix, name, random_id());
}

// Listing each folder on the way makes an NFS client forget what it had cached of them.
bool appears(const fs::path& root, const fs::path& entry) {
  for (const Stopwatch waited; waited.seconds() < 2;
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    if (std::error_code ignored; fs::exists(root / entry, ignored)) return true;
    fs::path folder = root;
    for (const fs::path& part : entry) {
      FirstError().attempt([&] { names_in(std::exchange(folder, folder / part)); });
    }
  }
  return false;
}

// Tells every rank what each has written.
std::vector<Manifest::Shard> gather_shards(const WrittenShard& mine, const std::vector<int>& writers,
                                           int64_t step, Communicator& group) {
  for (const std::string& tensor : gather_text(group, mine.ruined)) {
    if (tensor.empty()) continue;
    throw Ruined(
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

Store::Store(Storage storage, int replicas, const Lease::Terms& terms)
    : storage_(std::move(storage)),
      group_(storage_.group()),
      replicas_(std::min(replicas, storage_.site_count())) {
  together(group_, [&] {
    if (storage_.is_leader()) folder_ = std::make_unique<Folder>(storage_.path(), terms);
  });
  with_draft([&](const fs::path& draft) { check_ranks_share(draft); });
  settle_unfinished_commits();
}

void Store::on_leaders(const std::function<void(Folder&)>& work) {
  together(group_, [&] {
    if (folder_) work(*folder_);
  });
}

// Whatever is left of the draft afterwards is deleted, so that a failure gives back its room on the disk.
void Store::with_draft(const std::function<void(const fs::path&)>& work) {
  fs::path draft;
  const auto drop = [&] {
    if (folder_ && !draft.empty()) folder_->drop_draft(draft);
  };
  try {
    on_leaders([&](Folder& folder) {
      // A folder that has been deleted and made again must not seem to have been away.
      for (const std::string& rewind : followed_rewinds_) folder.mark(rewind);
      draft = folder.begin_draft();
    });
    work(gather_text(group_, draft)[storage_.leader_of(storage_.own_site())]);
  } catch (const AgreedError&) {
    drop();
    throw;
  }
  drop();
}

void Store::check_ranks_share(const fs::path& draft) {
  together(group_, [&] {
    if (appears(storage_.path(), draft)) return;
    const bool is_shared = storage_.name_of(storage_.own_site()).empty();
    throw bad_input(
        "{} on {} is not the folder that rank {} sees. {}", storage_.path().string(), node_name(),
        storage_.leader_of(storage_.own_site()),
        is_shared
            ? R"(It must be shared by all ranks; without such a folder, set checkpoint.storage = "node-local")"
            : "The ranks of a node must share one; if they are on different nodes, set BRAID_NODE");
  });
}

// If any site got as far as the name, all had their part ready, and so the checkpoint counts.
void Store::settle_unfinished_commits() {
  const std::vector<int64_t> committed = storage_.steps();
  for (const std::string& ready : storage_.names(ready_prefix)) {
    const std::string name = ready.substr(ready_prefix.size());
    const bool counts = std::ranges::count(committed, step_named(name)) > 0;
    on_leaders([&](Folder& folder) {
      if (counts && folder.has(ready) && !folder.has(name)) folder.publish(ready, name);
      folder.discard(ready);
    });
  }
}

int64_t Store::save(Manifest manifest, const Layout& layout, const Runs& runs, bool keeps_for_good) {
  manifest.id = broadcast_text(group_, 0, random_id());
  const std::vector<int> writers = layout.plan().working_ranks();
  with_draft([&](const fs::path& draft) {
    const fs::path here = storage_.path() / draft;
    WrittenShard mine;
    together(group_, [&] {
      if (layout.plan().uses(group_.rank())) mine = write_shard(here, manifest, layout, group_.rank(), runs);
    });
    manifest.shards = gather_shards(mine, writers, manifest.progress.step, group_);
    deliver(replication(writers, replicas_, storage_), manifest.shards, {here, here}, group_);
    on_leaders([&](Folder& folder) {
      for (const ParameterSpec& parameter : layout.spec().parameters) {
        manifest.shapes[parameter.name] = parameter.shape;
      }
      for (size_t shard = 0; shard < writers.size(); ++shard) {
        manifest.shards[shard].pieces = owned_pieces(layout, writers[shard]);
      }
      folder.add(draft, manifest_name, to_json(manifest));
      if (keeps_for_good) folder.add(draft, keep_mark, "");
      folder.seal(draft);
    });
    commit(draft, step_name(manifest.progress.step));
  });
  return manifest.bytes();
}

// Several sites cannot rename at once. So each first puts its part where it outlasts the job, but is not yet
// seen.
void Store::commit(const fs::path& draft, const std::string& name) {
  const bool is_alone = storage_.site_count() == 1;
  try {
    on_leaders([&](Folder& folder) {
      // Only a save that was reported as failed can have left these.
      folder.set_aside(name, aside_name(name));
      folder.discard(ready_name(name));
      folder.publish(draft, is_alone ? name : ready_name(name));
    });
  } catch (const AgreedError&) {
    if (folder_) FirstError().attempt([&] { folder_->discard(ready_name(name)); });
    throw;
  }
  if (!is_alone) on_leaders([&](Folder& folder) { folder.publish(ready_name(name), name); });
}

int Store::mend(const Found& found, const std::set<int>& leaving) {
  const std::vector<Delivery> deliveries = restoration(found, replicas_, storage_, leaving);
  if (deliveries.empty() && found.faults.empty() &&
      std::ssize(found.manifest_sites) == storage_.site_count()) {
    return 0;
  }
  const int site = storage_.own_site();
  with_draft([&](const fs::path& draft) {
    deliver(deliveries, found.manifest.shards, {storage_.path() / found.name, storage_.path() / draft},
            group_);
    on_leaders([&](Folder& folder) {
      if (!found.manifest_sites.contains(site)) folder.add(draft, manifest_name, to_json(found.manifest));
      if (found.is_kept_for_good) folder.add(draft, keep_mark, "");
      folder.seal(draft);
      const std::string aside = aside_name(found.name);
      if (found.rival_sites.contains(site)) folder.set_aside(found.name, aside);
      for (const Found::Fault& fault : found.faults) {
        if (fault.site == site) folder.set_aside(found.name, fault.file, aside);
      }
      folder.merge(draft, found.name);
    });
  });
  return static_cast<int>(deliveries.size());
}

void Store::prune(int64_t newest, Retention retention) {
  std::vector<int64_t> steps = storage_.steps();
  std::erase_if(steps, [&](int64_t step) { return step >= newest; });
  steps.resize(std::max<int64_t>(0, std::ssize(steps) - (retention.count - 1)));
  std::erase_if(steps, [&](int64_t step) { return retention.every > 0 && step % retention.every == 0; });
  if (steps.empty()) return;
  std::vector<double> marks;
  marks.reserve(steps.size());
  for (const int64_t step : steps) {
    marks.push_back(folder_ && folder_->has(fs::path(step_name(step)) / keep_mark) ? 1 : 0);
  }
  marks = largest_of(group_, marks);
  on_leaders([&](Folder& folder) {
    for (size_t index = 0; index < steps.size(); ++index) {
      if (marks[index] > 0) continue;
      folder.discard(ready_name(step_name(steps[index])));
      folder.discard(step_name(steps[index]));
    }
  });
}

std::string Store::set_aside(int64_t step) {
  std::string aside = broadcast_text(group_, 0, aside_name(step_name(step)));
  on_leaders([&](Folder& folder) { folder.set_aside(step_name(step), aside); });
  return aside;
}

std::vector<std::string> Store::rewinds() { return storage_.names(rewind_prefix); }

std::string Store::new_rewind(int64_t step) {
  return broadcast_text(group_, 0, fmt::format("{}{}-{}", rewind_prefix, step, random_id()));
}

int Store::follow_rewind(const std::string& rewind, bool sets_aside) {
  const int64_t last_kept = parse_integer(split_at(rewind, "-").at(1)).value_or(INT64_MAX);
  int count = 0;
  on_leaders([&](Folder& folder) {
    if (folder.has(rewind)) return;
    for (const std::string& name : sets_aside ? names_in(storage_.path()) : std::vector<std::string>()) {
      if (step_named(name) <= last_kept) continue;
      folder.set_aside(name, aside_name(name));
      ++count;
    }
    folder.mark(rewind);
  });
  followed_rewinds_.push_back(rewind);
  return static_cast<int>(largest_of(group_, {static_cast<double>(count)})[0]);
}

}  // namespace braid
