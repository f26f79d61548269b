#include "checkpoints/storage/inspection.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoints/format/block_checksums.h"
#include "checkpoints/format/shards.h"
#include "checkpoints/storage/gather.h"
#include "kernels/cpu/threads.h"
#include "support/privacy.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json fault_of(const Error& error) {
  return {{"message", error.what()}, {"is_unreadable", dynamic_cast<const Unreadable*>(&error) != nullptr}};
}

// A site leader's report on its copy of the manifest.
json inspect_manifest(const StorageView& storage, const std::string& name, std::string& text) {
  const std::optional<StoredEntry> entry = storage.entry_of(name);
  if (!entry) {
    return json::object();
  }
  const fs::path folder = storage.path() / entry->name;
  json report{{"entry", entry->name}, {"is_kept", !is_absent(folder / keep_mark)}};
  if (const auto validation = read_validation(folder)) {
    report["validation"] = json::array({validation->loss, validation->data});
  }
  const fs::path file = folder / manifest_name;
  try {
    if (is_absent(file)) {
      throw bad_input("{} is missing", file.string());
    }
    text = read_manifest_text(file);
    const Manifest manifest = parse_manifest(text, file);
    if (const int64_t step = manifest.progress.step; step_named(name).value_or(step) != step) {
      throw bad_input("{} is of step {}, so its folder must be called {}", file.string(), step,
                      step_name(step));
    }
    report["id"] = manifest.id;
  } catch (const Error& error) {
    report["fault"] = fault_of(error);
    report["is_newer"] = dynamic_cast<const NewerFormat*>(&error) != nullptr;
  }
  return report;
}

void check_shard(const fs::path& folder, const Manifest::Shard& shard, VerifyLevel level) {
  if (level == VerifyLevel::sizes) {
    return check_size(*open_reader(folder / shard.file), shard);
  }
  const CheckedShard opened = open_shard(folder, shard);
  if (!opened.is_as_uploaded || level == VerifyLevel::every_byte) {
    check_content(*opened.reader, shard);
  }
}

using Copies = std::vector<std::vector<int>>;  // For each shard, some sites.

// Adds each of the `copies` to the holders or the faults, unless it is not there at all. A site's ranks share
// the work.
void check_copies(CheckpointInfo& found, const StorageView& storage, const Copies& copies,
                  VerifyLevel level) {
  const bool reads = level != VerifyLevel::sizes;
  const int site = storage.own_site();
  const fs::path folder = found.folder_in(storage);
  std::vector<int> mine;
  with_synced_errors(storage.group(), [&] {
    int count = 0;
    for (int shard = 0; shard < std::ssize(copies); ++shard) {
      if (std::ranges::count(copies[shard], site) == 0) {
        continue;
      }
      const bool is_mine = storage.rank_for(site, count++) == storage.group().rank();
      if (is_mine && !is_absent(folder / found.manifest.shards[shard].file)) {
        mine.push_back(shard);
      }
    }
  });
  std::vector<json> faults(mine.size());
  kernels::cpu::on_threads(
      reads && !is_in_bucket(folder) ? kernels::cpu::threads_for(std::ssize(mine), chunk_bytes) : 1,
      [&](Share share) {
        for (size_t index = share.index; index < mine.size(); index += share.parts) {
          try {
            check_shard(folder, found.manifest.shards[mine[index]], level);
          } catch (const Error& error) {
            faults[index] = fault_of(error);
          }
        }
      });

  const std::vector<json> results = gather_values(storage.group(), {{"shards", mine}, {"faults", faults}});
  for (int rank = 0; rank < std::ssize(results); ++rank) {
    for (size_t index = 0; index < results[rank]["shards"].size(); ++index) {
      const int shard = results[rank]["shards"][index];
      const json& fault = results[rank]["faults"][index];
      if (fault.is_null()) {
        found.holders[shard].push_back(storage.site_of(rank));
      } else {
        found.faults.push_back({.site = storage.site_of(rank),
                                .file = found.manifest.shards[shard].file,
                                .message = fault["message"],
                                .is_unreadable = fault["is_unreadable"]});
      }
    }
  }
}

void find_shards(CheckpointInfo& found, const StorageView& storage, VerifyLevel verify_level) {
  const size_t shards = found.manifest.shards.size();
  const int site = storage.own_site();
  const bool may_be_here = !found.entries[site].empty() && !found.rival_sites.contains(site);
  const std::vector<int> here = may_be_here ? std::vector{site} : std::vector<int>();
  found.holders.resize(shards);
  check_copies(found, storage, Copies(shards, here), VerifyLevel::sizes);
  if (verify_level == VerifyLevel::sizes) {
    return;
  }

  Copies unread = std::exchange(found.holders, Copies(shards));
  if (verify_level != VerifyLevel::one_copy) {
    return check_copies(found, storage, unread, verify_level);
  }
  while (true) {
    Copies next(shards);
    for (size_t shard = 0; shard < shards; ++shard) {
      if (!found.holders[shard].empty() || unread[shard].empty()) {
        continue;
      }
      next[shard] = {unread[shard][shard % unread[shard].size()]};
      std::erase(unread[shard], next[shard].front());
    }
    if (next == Copies(shards)) {
      return;
    }
    check_copies(found, storage, next, verify_level);
  }
}

}  // namespace

fs::path CheckpointInfo::folder_in(const StorageView& storage) const {
  const std::string& entry = entries[storage.own_site()];
  return storage.path() / (entry.empty() ? name : entry);
}

FileSet CheckpointInfo::annotations() const {
  FileSet files;
  if (is_kept_permanently) {
    files[keep_mark] = "";
  }
  if (validation) {
    files[validation_name] = to_json(*validation);
  }
  return files;
}

bool CheckpointInfo::may_be_elsewhere() const {
  return !is_intact() && faults.empty() && manifest.is_node_local;
}

int CheckpointInfo::copies() const {
  return holders.empty() ? 0
                         : static_cast<int>(std::ranges::min(holders, {}, &std::vector<int>::size).size());
}

std::vector<CheckpointInfo> inspect(const StorageView& storage, const std::string& name,
                                    VerifyLevel verify_level) {
  std::string text;
  json own_report;
  with_synced_errors(storage.group(), [&] {
    if (storage.is_leader()) {
      own_report = inspect_manifest(storage, name, text);
    }
  });
  const std::vector<json> reports = gather_values(storage.group(), own_report);
  CheckpointInfo common{.name = name};
  std::map<std::string, std::set<int>> sites_by_id;
  for (int site = 0; site < storage.site_count(); ++site) {
    const json& report = reports[storage.leader_of(site)];
    common.entries.push_back(report.value("entry", ""));
    if (report.contains("id")) {
      sites_by_id[report["id"]].insert(site);
    }
    if (report.contains("fault")) {
      common.faults.push_back({.site = site,
                               .file = manifest_name,
                               .message = report["fault"]["message"],
                               .is_unreadable = report["fault"]["is_unreadable"]});
    }
    common.is_kept_permanently |= report.value("is_kept", false);
    if (report.value("is_newer", false)) {
      common.newer_format = common.faults.back().message;
    }
  }
  if (sites_by_id.empty()) {
    return {common};
  }

  common.newer_format.reset();  // Beside an intact manifest, one that claims a newer format is damaged.
  std::vector<CheckpointInfo> saves;
  for (const auto& [id, sites] : sites_by_id) {
    CheckpointInfo& found = saves.emplace_back(common);
    found.manifest =
        parse_manifest(broadcast_text(storage.group(), storage.leader_of(*sites.begin()), text), name);
    found.manifest_sites = sites;
    for (const int site : sites) {
      const json validation = reports[storage.leader_of(site)].value("validation", json());
      if (!validation.is_null()) {
        found.validation = {validation[0], validation[1]};
      }
    }
    for (const auto& [other, theirs] : sites_by_id) {
      if (other != id) {
        found.rival_sites.insert(theirs.begin(), theirs.end());
      }
    }
    find_shards(found, storage, verify_level);
  }
  std::ranges::stable_sort(saves, std::greater(), [](const CheckpointInfo& found) {
    return std::pair(found.is_intact(), found.manifest.time);
  });
  return saves;
}

// Of two ranks' sets of permissions, the larger holds the other.
void inherit_privacy(const CheckpointInfo& found, const StorageView& storage, const fs::path& destination) {
  const fs::perms withheld = withheld_permissions({found.folder_in(storage) / manifest_name}, destination);
  const auto most = static_cast<unsigned>(largest_of(storage.group(), {static_cast<double>(withheld)})[0]);
  withhold_from_new_files(static_cast<fs::perms>(most));
}

std::vector<std::string> describe_problems(const CheckpointInfo& found, const StorageView& storage) {
  constexpr size_t max_lines = 6;
  std::vector<std::string> lines;
  lines.reserve(found.faults.size());
  for (const CheckpointInfo::Fault& fault : found.faults) {
    lines.push_back(storage.with_site_name(fault.site, fault.message));
  }
  for (size_t shard = 0; shard < found.holders.size(); ++shard) {
    const std::string& file = found.manifest.shards[shard].file;
    if (!found.holders[shard].empty()) {
      continue;
    }
    const bool is_damaged = std::ranges::count(found.faults, file, &CheckpointInfo::Fault::file) > 0;
    if (storage.site_count() > 1) {
      lines.push_back(fmt::format("none of the {} nodes has {}{}/{}", storage.site_count(),
                                  is_damaged ? "an intact " : "", found.name, file));
    } else if (!is_damaged) {
      lines.push_back((found.folder_in(storage) / file).string() + " is missing");
    }
  }
  if (lines.empty() && !found.has_manifest()) {
    lines.push_back((storage.path() / found.name).string() + " is missing");
  }
  if (lines.size() > max_lines) {
    lines[max_lines - 1] = fmt::format("and {} more like that", lines.size() - max_lines + 1);
    lines.resize(max_lines);
  }
  return lines;
}

}  // namespace braid::checkpoints
