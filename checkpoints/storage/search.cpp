#include "checkpoints/storage/search.h"

#include <algorithm>

#include "parallel/comm/agreement.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

// Older checkpoints mostly repeat the same problems.
constexpr int max_described = 3;

bool exists_anywhere(const fs::path& path, parallel::Communicator& group) {
  bool is_here = false;
  with_synced_errors(group, [&] { is_here = is_present(path); });
  return on_any_rank(group, is_here);
}

// With a file name at its end.
fs::path normalized_path(const fs::path& path) {
  if (is_in_bucket(path)) {
    return absolute_path(path);
  }
  const fs::path normal = path.lexically_normal();
  if (normal.filename() == "." || normal.filename() == "..") {
    return normalized_path(fs::absolute(normal));
  }
  return normal.has_filename() || !normal.has_relative_path() ? normal
                                                              : normalized_path(normal.parent_path());
}

std::optional<std::string> checkpoint_named(const fs::path& path, parallel::Communicator& group) {
  if (!exists_anywhere(path, group)) {
    throw AgreedError(ExitStatus::bad_input, fmt::format("there is no folder {}", path.string()));
  }
  std::string name = broadcast_text(group, 0, path.filename());
  if (step_named(split_off_run(name).first) || exists_anywhere(path / manifest_name, group)) {
    return name;
  }
  return std::nullopt;
}

}  // namespace

Location::Location(const fs::path& path, const std::optional<std::string>& run,
                   const std::vector<std::string>& nodes, parallel::Communicator& group)
    : name(checkpoint_named(normalized_path(path), group)),
      storage(StorageView::on_nodes(name ? normalized_path(path).parent_path() : path, nodes, group)) {
  if (name && !step_named(split_off_run(*name).first)) {
    return;
  }
  runs = Catalog::of({&storage}).runs;
  if (run) {
    runs = {named_run(runs, *run, storage.path())};
  }
  if (name) {
    std::erase_if(runs, [&](const StoredRun& each) { return !each.entries.contains(*name); });
    if (run && runs.empty()) {
      throw AgreedError(ExitStatus::bad_input,
                        fmt::format("--run is {}, but {} is not of that run", *run, path.string()));
    }
    const int64_t step = step_named(split_off_run(*name).first).value_or(0);
    // Branches may share it.
    const auto repeats =
        std::ranges::unique(runs, {}, [&](const StoredRun& each) { return each.run.branch_at(step); });
    runs.erase(repeats.begin(), repeats.end());
  }
  if (runs.empty()) {
    return;
  }
  if (name) {
    name = split_off_run(*name).first;
  }
  if (runs.size() == 1) {
    storage = storage.of_run(runs.front().run);
  }
}

std::vector<Location> Location::by_run() const {
  if (runs.size() < 2) {
    return {*this};
  }
  Location one = *this;
  std::vector<Location> all;
  for (const StoredRun& each : runs) {
    one.runs = {each};
    one.storage = storage.of_run(each.run, /*owns_unknown=*/false);
    all.push_back(one);
  }
  one.runs.clear();
  one.storage = storage.of_run({}, /*owns_unknown=*/true);
  if (!name) {
    all.push_back(one);
  }
  return all;
}

void Location::require_one_run(const std::string& remedy) const {
  if (runs.size() < 2) {
    return;
  }
  throw AgreedError(ExitStatus::bad_input,
                    fmt::format("{} holds checkpoints of {} runs:{}\n  {}", storage.path().string(),
                                runs.size(), describe_runs(runs), remedy));
}

std::vector<std::string> Location::names() const {
  if (name) {
    return {*name};
  }
  std::vector<std::string> all;
  for (const int64_t step : storage.steps()) {
    all.push_back(step_name(step));
  }
  return all;
}

Search newest_intact(const std::vector<const StorageView*>& storages, const std::optional<std::string>& name,
                     VerifyLevel verify_level) {
  std::vector<std::pair<std::string, const StorageView*>> places;
  for (const StorageView* storage : storages) {
    if (name) {
      bool is_here = false;
      storage->read_on_leaders([&] { is_here = storage->entry_of(*name).has_value(); });
      if (on_any_rank(storage->group(), is_here)) {
        places.emplace_back(*name, storage);
      }
      continue;
    }
    for (const int64_t step : storage->steps()) {
      places.emplace_back(step_name(step), storage);
    }
  }
  std::ranges::stable_sort(places, std::greater(), [](const auto& place) { return step_named(place.first); });

  Search search;
  int passed = 0;
  for (const auto& [place, storage] : places) {
    CheckpointInfo found = inspect(*storage, place, verify_level).front();
    if (found.is_intact()) {
      return {.found = std::move(found),
              .storage = storage,
              .skipped = search.skipped,
              .may_be_elsewhere = search.may_be_elsewhere};
    }
    if (found.newer_format) {
      throw AgreedError(ExitStatus::bad_input, *found.newer_format);
    }
    if (const auto fault = std::ranges::find(found.faults, true, &CheckpointInfo::Fault::is_unreadable);
        fault != found.faults.end()) {
      throw AgreedError(ExitStatus::failed,
                        fmt::format("{}\n  The error may be temporary, so {} is not skipped. Try again, or "
                                    "choose an earlier checkpoint.",
                                    storage->with_site_name(fault->site, fault->message), place));
    }
    for (const std::string& line : describe_problems(found, *storage)) {
      if (passed < max_described) {
        search.skipped += "\n  " + line;
      }
    }
    if (passed == max_described) {
      search.skipped += "\n  and older checkpoints have problems too";
    }
    search.may_be_elsewhere |= found.may_be_elsewhere();
    ++passed;
  }
  return search;
}

CheckpointInfo require_intact(const Location& location) {
  location.require_one_run();
  Search search = newest_intact({&location.storage}, location.name, VerifyLevel::one_copy);
  if (search.found && search.skipped.empty()) {
    return std::move(*search.found);
  }
  const std::string folder =
      location.name ? location.storage.path() / *location.name : location.storage.path();
  std::string message = fmt::format("no checkpoint in {} can be used:{}", folder, search.skipped);
  if (search.skipped.empty()) {
    message = fmt::format("there is no checkpoint in {}", folder);
  }
  if (search.found) {
    message = fmt::format(
        "the newest checkpoint in {} cannot be used:{}\n  The newest that can is {}; name that folder to "
        "take it.",
        folder, search.skipped, search.found->folder_in(location.storage).filename().string());
  }
  if (search.may_be_elsewhere) {
    throw OnOtherNodes(message);
  }
  throw AgreedError(ExitStatus::bad_input, message);
}

}  // namespace braid::checkpoints
