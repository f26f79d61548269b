#include "checkpoints/storage/catalog.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include <span>

#include "checkpoints/storage/gather.h"
#include "checkpoints/storage/legacy_runs.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::checkpoints {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Run, id, adopted, branches)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StoredEntry, name, step, is_ready, state, run, save, time, settings,
                                   output_dir, derived_run, lineage)

namespace {

void add_listings(std::vector<SiteListing>& listings, const StorageView& storage) {
  SiteListing mine;
  storage.read_on_leaders([&] {
    mine.entries = storage.entries();
    mine.marks = names_in(storage.path().empty() ? "." : storage.path());
  });
  std::erase_if(mine.entries, [](const StoredEntry& entry) { return !entry.has_known_owner(); });
  std::erase_if(mine.marks, [](const std::string& name) { return !name.starts_with(rewind_prefix); });
  const auto all = gather_values(storage.group(), {{"entries", mine.entries}, {"marks", mine.marks}});
  for (int site = 0; site < storage.site_count(); ++site) {
    const nlohmann::json& theirs = all[storage.leader_of(site)];
    listings.push_back(
        {storage.site_count() > 1 ? storage.name_of(site) : "", theirs["entries"], theirs["marks"]});
  }
}

// Each branch that has a checkpoint, with nothing but its `run` filled in.
Catalog branches_among(const std::vector<SiteListing>& listings) {
  std::vector<const StoredEntry*> entries;
  for (const SiteListing& site : listings) {
    for (const StoredEntry& entry : site.entries) {
      if (!entry.is_ready) {
        entries.push_back(&entry);
      }
    }
  }
  // A branch comes before those that it continues, unless they have gone further. Only an intact manifest has
  // the run's id.
  std::ranges::stable_sort(entries, std::greater(), [](const StoredEntry* entry) {
    return std::pair(entry->state == StoredEntry::State::intact, entry->step);
  });
  Catalog catalog;
  std::set<std::string> seen;
  for (const StoredEntry* entry : entries) {
    Run run{.id = entry->run.id, .branches = entry->run.branches};
    std::erase_if(run.branches, [&](const auto& branch) { return branch.first >= entry->step; });
    if (!seen.insert(run.branch()).second) {
      continue;
    }
    const bool is_shared =
        std::ranges::any_of(catalog.runs, [&](const StoredRun& each) { return entry->belongs_to(each.run); });
    (is_shared ? catalog.continued_branches : catalog.runs).push_back({.run = std::move(run)});
  }
  return catalog;
}

void add_entries(StoredRun& stored, const SiteListing& site) {
  for (const StoredEntry& entry : site.entries) {
    if (entry.is_ready || !entry.belongs_to(stored.run)) {
      continue;
    }
    stored.entries.insert(entry.name);
    auto& last_save = stored.output_dirs[entry.output_dir];
    last_save = std::max(last_save, {entry.time, entry.step});
    if (!site.name.empty()) {
      stored.sites.insert(site.name);
    }
    if (std::tie(entry.time, entry.step) < std::tie(stored.time, stored.step)) {
      continue;
    }
    stored.step = entry.step;
    stored.time = entry.time;
    stored.settings = entry.settings;
  }
}

}  // namespace

Rewind Rewind::to(int64_t step, const std::string& run, const std::string& settings,
                  parallel::Communicator& group) {
  return {broadcast_text(group, 0, fmt::format("{}{}-{}-{}", rewind_prefix, step, random_id(), settings)),
          run};
}

std::string Rewind::settings() const {
  const std::vector<std::string> parts = split_at(name, "-");
  return parts.size() > 3 ? parts[3] : "";
}

int64_t Rewind::last_kept_step() const {
  return parse_integer(split_at(name, "-").at(1)).value_or(INT64_MAX);
}

Catalog Catalog::of(const std::vector<const StorageView*>& storages) {
  std::vector<SiteListing> listings;
  for (const StorageView* storage : storages) {
    add_listings(listings, *storage);
  }
  const std::map<std::string, std::string> owners = assign_legacy_runs(listings);

  std::set<std::pair<std::string, std::string>> rewinds;
  for (const SiteListing& site : listings) {
    for (const std::string& mark : site.marks) {
      if (const auto [name, run] = split_off_run(mark); !run.empty()) {
        rewinds.emplace(name, run);
      }
    }
  }

  Catalog catalog = branches_among(listings);
  const auto describe = [&](StoredRun& stored) {
    for (const SiteListing& site : listings) {
      add_entries(stored, site);
    }
    for (const auto& [save, run] : owners) {
      if (run == stored.run.id) {
        stored.run.adopted.insert(save);
      }
    }
  };
  std::ranges::for_each(catalog.runs, describe);
  std::ranges::for_each(catalog.continued_branches, describe);
  name_runs(catalog.runs);
  std::ranges::stable_sort(catalog.runs, std::greater(), &StoredRun::time);
  for (const auto& [name, run] : rewinds) {
    catalog.rewinds.push_back({name, run});
  }
  return catalog;
}

Run Catalog::run_called(const std::string& id) const {
  const auto found = std::ranges::find(runs, id, [](const StoredRun& stored) { return stored.run.id; });
  return found != runs.end() ? Run{id, found->run.adopted} : Run{id};
}

void name_runs(std::vector<StoredRun>& runs) {
  for (StoredRun& each : runs) {
    const auto siblings =
        std::ranges::count(runs, each.run.id, [](const StoredRun& other) { return other.run.id; });
    each.name = siblings > 1 ? each.run.branch() : each.run.id;
  }
}

std::string serialized(const Run& run) {
  return nlohmann::json(Run{.id = run.id, .branches = run.branches}).dump();
}

Run Catalog::deserialize(const std::string& text) const {
  Run run = nlohmann::json::parse(text);
  run.adopted = run_called(run.id).adopted;
  return run;
}

std::string describe_runs(const std::vector<StoredRun>& runs) {
  constexpr size_t max_sites_named = 4;
  std::string text;
  for (const StoredRun& stored : runs) {
    text += fmt::format("\n  run {}: step {}, saved {:%F %T} UTC", stored.name, stored.step,
                        fmt::gmtime(stored.time));
    if (stored.entries.empty()) {
      text += " according to the metrics, but not found";
    } else if (stored.sites.size() > max_sites_named) {
      text += fmt::format(", on {} nodes", stored.sites.size());
    } else if (!stored.sites.empty()) {
      text += fmt::format(", on {}", fmt::join(stored.sites, ", "));
    }
    const auto newest =
        std::ranges::max_element(stored.output_dirs, {}, [](const auto& dir) { return dir.second; });
    if (newest != stored.output_dirs.end() && !newest->first.empty()) {
      text += ", with output.dir " + newest->first;
    }
  }
  return text;
}

const StoredRun& named_run(const std::vector<StoredRun>& runs, const std::string& name,
                           const std::string& folder) {
  const auto found = std::ranges::find(runs, name, &StoredRun::name);
  if (found != runs.end()) {
    return *found;
  }
  throw AgreedError(ExitStatus::bad_input,
                    fmt::format("--run is {}, but {} holds {}{}", name, folder,
                                runs.empty() ? "no checkpoint" : "only:", describe_runs(runs)));
}

}  // namespace braid::checkpoints
