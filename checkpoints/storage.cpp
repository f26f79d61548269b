#include "checkpoints/storage.h"

#include <algorithm>
#include <map>
#include <set>

#include "parallel/comm/agreement.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace braid {
namespace {

constexpr std::string_view step_prefix = "step-";

}  // namespace

Storage Storage::shared(std::filesystem::path path, Communicator& group) {
  return on_nodes(std::move(path), std::vector<std::string>(group.size()), group);
}

Storage Storage::on_nodes(std::filesystem::path path, const std::vector<std::string>& nodes,
                          Communicator& group) {
  Storage storage;
  storage.path_ = std::move(path);
  storage.group_ = &group;
  std::map<std::string, int> numbers;
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto [site, is_new] = numbers.try_emplace(nodes[rank], storage.site_count());
    if (is_new) {
      storage.names_.push_back(nodes[rank]);
      storage.ranks_.emplace_back();
    }
    storage.sites_.push_back(site->second);
    storage.ranks_[site->second].push_back(rank);
  }
  return storage;
}

std::filesystem::path Storage::folder_of(const std::string& name) const {
  return path_ / (is_absent(path_ / name) && !is_absent(path_ / ready_name(name)) ? ready_name(name) : name);
}

std::string Storage::placed(int site, const std::string& message) const {
  return site_count() > 1 ? fmt::format("on {}, {}", names_[site], message) : message;
}

std::vector<std::string> Storage::names(std::string_view prefix) const {
  std::string mine;
  together(*group_, [&] {
    if (!is_leader()) return;
    for (const std::string& name : names_in(path_)) {
      if (name.starts_with(prefix)) mine += name + "/";
    }
  });
  std::set<std::string> all;
  for (const std::string& theirs : gather_text(*group_, mine)) {
    for (std::string& name : split_at(theirs, "/")) all.insert(std::move(name));
  }
  all.erase("");
  return {all.begin(), all.end()};
}

std::vector<int64_t> Storage::steps() const {
  std::vector<int64_t> found;
  for (const std::string& name : names(step_prefix)) {
    if (const auto step = step_named(name)) found.push_back(*step);
  }
  std::ranges::sort(found);
  return found;
}

std::string step_name(int64_t step) { return fmt::format("{}{:08}", step_prefix, step); }

std::optional<int64_t> step_named(std::string_view name) {
  const auto step =
      name.starts_with(step_prefix) ? parse_integer(name.substr(step_prefix.size())) : std::nullopt;
  return step >= 0 && step_name(step.value_or(0)) == name ? step : std::nullopt;
}

}  // namespace braid
