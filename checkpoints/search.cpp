#include "checkpoints/search.h"

#include <algorithm>

#include "parallel/comm/agreement.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

// Those of older checkpoints are mostly the same again.
constexpr int most_described = 3;

bool exists_anywhere(const fs::path& path, Communicator& group) {
  std::error_code ignored;
  return largest_of(group, {fs::exists(path, ignored) ? 1.0 : 0.0})[0] > 0;
}

// With a file name at its end.
fs::path tidied(const fs::path& path) {
  const fs::path normal = path.lexically_normal();
  if (normal.filename() == "." || normal.filename() == "..") return tidied(fs::absolute(normal));
  return normal.has_filename() || !normal.has_relative_path() ? normal : tidied(normal.parent_path());
}

std::optional<std::string> checkpoint_named(const fs::path& path, Communicator& group) {
  if (!exists_anywhere(path, group)) {
    throw AgreedError(ExitStatus::bad_input, fmt::format("there is no folder {}", path.string()));
  }
  std::string name = broadcast_text(group, 0, path.filename());
  if (step_named(name) || exists_anywhere(path / manifest_name, group)) return name;
  return std::nullopt;
}

}  // namespace

Location::Location(const fs::path& path, const std::vector<std::string>& nodes, Communicator& group)
    : name(checkpoint_named(tidied(path), group)),
      storage(Storage::on_nodes(name ? tidied(path).parent_path() : path, nodes, group)) {}

std::vector<std::string> Location::names() const {
  if (name) return {*name};
  std::vector<std::string> all;
  for (const int64_t step : storage.steps()) all.push_back(step_name(step));
  return all;
}

Search newest_whole(const std::vector<const Storage*>& storages, const std::optional<std::string>& name,
                    Scrutiny scrutiny) {
  std::vector<std::pair<std::string, const Storage*>> places;
  for (const Storage* storage : storages) {
    if (name && exists_anywhere(storage->path() / *name, storage->group())) {
      places.emplace_back(*name, storage);
    }
    if (name) continue;
    for (const int64_t step : storage->steps()) places.emplace_back(step_name(step), storage);
  }
  std::ranges::stable_sort(places, std::greater(), [](const auto& place) { return step_named(place.first); });

  Search search;
  int passed = 0;
  for (const auto& [place, storage] : places) {
    Found found = inspect(*storage, place, scrutiny).front();
    if (found.is_whole()) return {std::move(found), storage, search.passed_over};
    if (found.newer_format) throw AgreedError(ExitStatus::bad_input, *found.newer_format);
    if (const auto fault = std::ranges::find(found.faults, true, &Found::Fault::is_unreadable);
        fault != found.faults.end()) {
      throw AgreedError(
          ExitStatus::failed,
          fmt::format(
              "{}\n  That may pass, so {} is not given up. Try again, or choose an earlier checkpoint.",
              storage->placed(fault->site, fault->message), place));
    }
    for (const std::string& line : troubles_of(found, *storage)) {
      if (passed < most_described) search.passed_over += "\n  " + line;
    }
    if (passed == most_described) search.passed_over += "\n  and older checkpoints are no better";
    ++passed;
  }
  return search;
}

Found require_whole(const Location& location) {
  Search search = newest_whole({&location.storage}, location.name, Scrutiny::one_copy);
  if (search.found && search.passed_over.empty()) return std::move(*search.found);
  const std::string folder =
      location.name ? location.storage.path() / *location.name : location.storage.path();
  throw AgreedError(ExitStatus::bad_input,
                    search.found ? fmt::format("the newest checkpoint in {} cannot be used:{}\n  The newest "
                                               "that can is {}; name that folder to take it.",
                                               folder, search.passed_over, search.found->name)
                    : search.passed_over.empty()
                        ? fmt::format("there is no checkpoint in {}", folder)
                        : fmt::format("no checkpoint in {} can be used:{}", folder, search.passed_over));
}

}  // namespace braid
