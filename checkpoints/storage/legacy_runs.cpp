#include "checkpoints/storage/legacy_runs.h"

#include <fmt/ranges.h>

namespace braid::checkpoints {
namespace {

void keep_newer(const StoredEntry*& newest, const StoredEntry& entry) {
  if (newest == nullptr || std::tie(entry.time, entry.step) > std::tie(newest->time, newest->step)) {
    newest = &entry;
  }
}

// By the id of each save whose manifest names no run. It belongs to the run that has adopted it, or has made
// a replica of it. Until one has, the saves of one lineage in one folder are a run, whose id is derived from
// the newest.
std::map<std::string, std::string> owners_of_unnamed_saves(const std::vector<SiteListing>& listings) {
  std::map<std::string, std::string> adopters;
  std::map<std::string, std::string> owners;
  for (const SiteListing& site : listings) {
    for (const StoredEntry& entry : site.entries) {
      for (const std::string& save : entry.run.adopted) {
        adopters.try_emplace(save, entry.run.id);
      }
      if (!entry.derived_run.empty() && !entry.run.id.empty()) {
        owners.try_emplace(entry.save, entry.run.id);
      }
    }
  }
  owners.insert(adopters.begin(), adopters.end());

  const auto is_unclaimed = [&](const StoredEntry& entry) {
    return entry.run.id.empty() && !adopters.contains(entry.save);
  };
  std::map<std::string, const StoredEntry*> heads;
  for (const SiteListing& site : listings) {
    std::map<std::string, const StoredEntry*> newest_of_lineage;
    for (const StoredEntry& entry : site.entries) {
      if (is_unclaimed(entry)) {
        keep_newer(newest_of_lineage[entry.lineage], entry);
      }
    }
    for (const StoredEntry& entry : site.entries) {
      if (is_unclaimed(entry)) {
        keep_newer(heads[entry.save], *newest_of_lineage[entry.lineage]);
      }
    }
  }
  for (const auto& [save, head] : heads) {
    owners.try_emplace(save, owners.contains(head->save) ? owners[head->save] : head->derived_run);
  }
  return owners;
}

}  // namespace

void derive_legacy_ids(StoredEntry& entry, const Manifest& manifest) {
  std::string trained = fmt::format("{} {} {}", entry.settings, manifest.shapes, manifest.fields);
  for (const Manifest::Source& source : manifest.sources) {
    trained += " " + source.fingerprint;
  }
  entry.derived_run = short_checksum(trained);
  const auto folder = manifest.job.find("checkpoint.dir");
  entry.lineage = short_checksum(fmt::format(
      "{} {} {}", manifest.shapes, folder != manifest.job.end() ? folder->second : "", entry.output_dir));
}

std::map<std::string, std::string> assign_legacy_runs(std::vector<SiteListing>& listings) {
  std::map<std::string, std::string> owners = owners_of_unnamed_saves(listings);
  for (SiteListing& site : listings) {
    const StoredEntry* newest_unnamed = nullptr;
    for (StoredEntry& entry : site.entries) {
      if (!entry.run.id.empty()) {
        continue;
      }
      entry.run.id = owners.at(entry.save);
      if (!entry.is_ready) {
        keep_newer(newest_unnamed, entry);
      }
    }
    for (std::string& mark : site.marks) {
      if (newest_unnamed != nullptr && split_off_run(mark).second.empty()) {
        mark = name_with_run(mark, newest_unnamed->run.id);
      }
    }
  }
  return owners;
}

}  // namespace braid::checkpoints
