#include "launch/rendezvous/members.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

namespace braid::launch {

bool Member::is_ready() const {
  return report.standby && !report.is_working && (started.empty() || started == report.generation);
}

Members filter_members(const Members& members, const std::function<bool(const Member&)>& test) {
  Members passed = members;
  std::erase_if(passed, [&](const Member* member) { return !test(*member); });
  return passed;
}

std::vector<std::string> names_of(const Members& members) {
  std::vector<std::string> names(members.size());
  std::ranges::transform(members, names.begin(), &Member::name);
  return names;
}

std::string list_names(const std::vector<std::string>& names) {
  constexpr size_t max_listed = 8;
  if (names.size() < 2) {
    return names.empty() ? "none" : names.front();
  }
  const size_t listed = std::min(max_listed, names.size()) - 1;
  return fmt::format(
      "{} and {}", fmt::join(std::span(names).first(listed), ", "),
      names.size() > max_listed ? fmt::format("{} more", names.size() - listed) : names.back());
}

JobTraits majority_traits(const Members& members) {
  std::vector<std::pair<JobTraits, int>> votes;
  for (const Member* member : members) {
    const std::optional<StandbyWorkers>& standby = member->report.standby;
    if (!standby) {
      continue;
    }
    auto vote = std::ranges::find(votes, standby->traits, &std::pair<JobTraits, int>::first);
    if (vote == votes.end()) {
      vote = votes.emplace(vote, standby->traits, 0);
    }
    ++vote->second;
  }
  return std::ranges::max_element(votes, {}, &std::pair<JobTraits, int>::second)->first;
}

Shutdown traits_mismatch(const JobTraits& nodes, const JobTraits& jobs) {
  const auto status = static_cast<int>(ExitStatus::bad_input);
  if (nodes.identity.empty() != jobs.identity.empty()) {
    return {.kind = Shutdown::Kind::refused,
            .status = status,
            .message = "it was launched with another command than the job at that port"};
  }
  std::set<std::string> keys;
  for (const JobTraits* traits : {&nodes, &jobs}) {
    for (const auto& [key, value] : traits->identity) {
      keys.insert(key);
    }
  }
  std::string text = "its job or its data differ from the running job's, in more than their paths";
  for (const std::string& key : keys) {
    const auto value_in = [&](const JobTraits& traits) {
      return traits.identity.contains(key) ? traits.identity.at(key) : "not set";
    };
    if (value_in(nodes) == value_in(jobs)) {
      continue;
    }
    text += fmt::format("\n  {} is {}, where the job's is {}", key, value_in(nodes), value_in(jobs));
  }
  return {.kind = Shutdown::Kind::refused, .status = status, .message = text};
}

}  // namespace braid::launch
