// The coordinator's records of nodes, and the comparison of their jobs.
#pragma once

#include <functional>

#include "launch/rendezvous/messages.h"

namespace braid::launch {

/// A node, as its coordinator knows it.
struct Member {
  AgentReport report;
  std::string started;       ///< The id of the last generation that this coordinator told it to start.
  bool is_admitted = false;  ///< Its traits match the job's.

  const std::string& name() const { return report.node.name; }
  /// Whether it could start a generation now.
  bool is_ready() const;
};

using Members = std::vector<Member*>;

Members filter_members(const Members& members, const std::function<bool(const Member&)>& test);
std::vector<std::string> names_of(const Members& members);
/// "a, b and c", or the first few of many.
std::string list_names(const std::vector<std::string>& names);

/// The most common traits among the members with standby workers; a tie goes to the first. At least one
/// member must have standby workers.
JobTraits majority_traits(const Members& members);

/// The refusal for a node whose traits differ from the job's, which lists the differences.
Shutdown traits_mismatch(const JobTraits& nodes, const JobTraits& jobs);

}  // namespace braid::launch
