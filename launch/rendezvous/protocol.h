// What goes over a link between two nodes. The one that has dialled is looking for a coordinator.
#pragma once

#include <tuple>

#include "launch/rendezvous/messages.h"

namespace braid {

/// A coordinator's claim to lead, when two meet.
struct ElectionPriority {
  bool is_appointed = false;
  bool is_training = false;
  int64_t saved_step = 0;
  int64_t generation = 0;
  Node node;
  std::string job;  ///< A digest of its traits, once they are settled.

  bool outranks(const ElectionPriority& other) const {
    return std::tie(is_appointed, is_training, saved_step, generation, other.node.seat, other.node.id) >
           std::tie(other.is_appointed, other.is_training, other.saved_step, other.generation, node.seat,
                    node.id);
  }
  bool is_of_another_job(const ElectionPriority& other) const {
    return !job.empty() && !other.job.empty() && job != other.job;
  }
};

/// From a node that does not coordinate, or does so no longer.
struct Referral {
  std::optional<Endpoint> coordinator;
};

/// Who else there is to ask, should the coordinator go.
using Roster = std::vector<Node>;

/// A caller first gives its standing, and is answered with a standing or a referral. If it then reports, it
/// follows.
using Upward = std::variant<ElectionPriority, Report>;
using Downward = std::variant<ElectionPriority, Referral, Roster, Order>;

}  // namespace braid
