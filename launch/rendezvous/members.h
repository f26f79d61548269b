#pragma once

#include <functional>

#include "launch/rendezvous/messages.h"

namespace braid {

/// A node, as its coordinator knows it.
struct Member {
  AgentReport report;
  std::string started;       ///< The last generation that this coordinator has told it to start.
  bool is_admitted = false;  ///< Its job has been found to be the same.

  const std::string& name() const { return report.node.name; }
  /// It could start a generation now.
  bool is_ready() const;
};

using Members = std::vector<Member*>;

Members filter_members(const Members& members, const std::function<bool(const Member&)>& test);
std::vector<std::string> names_of(const Members& members);
/// "a, b and c", or the first few of many.
std::string list_names(const std::vector<std::string>& names);

/// The traits that most of the members on standby have, or those of the first among equals. There must be
/// one.
Traits majority_traits(const Members& members);

/// The refusal of a node whose traits differ from the job's.
Shutdown traits_mismatch(const Traits& nodes, const Traits& jobs);

}  // namespace braid
