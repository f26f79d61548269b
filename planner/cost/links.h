// The time of ring collectives and of point-to-point transfers.
#pragma once

#include <span>

#include "planner/cost/contention.h"
#include "planner/cost/profile.h"

namespace braid::planner {

/// The links under some groups of ranks, all of one size, that each run a collective at the same moment. The
/// slowest link sets the speed, and groups that leave a node divide its network among them.
struct GroupLinks {
  int size = 1;
  bool leaves_node = false;
  double latency = 0;  ///< Of one trip around the ring, or of one point-to-point send.
  double seconds_per_byte = 0;
  bool uses_cores = false;  ///< Between the CPUs of one node, the ranks' own cores do the copying.
  Load load;                ///< Resources are numbered by node, and after those by machine.

  Route route(CollectiveKind kind) const { return {kind, size, leaves_node}; }
  double seconds(const Profile& profile, Collective collective) const;
};

/// `ranks` holds the groups one after another, each of `size` ranks.
GroupLinks ring_links(const Profile& profile, std::span<const int> ranks, int size);

/// `ranks` holds pairs, in each of which the first sends to the second.
GroupLinks p2p_links(const Profile& profile, std::span<const int> ranks);

/// What some ranks take of their machines' cores while they compute.
Load compute_load(const Profile& profile, std::span<const int> ranks);

}  // namespace braid::planner
