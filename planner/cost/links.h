// The time of ring collectives, all-to-alls and point-to-point transfers.
#pragma once

#include <span>

#include "planner/cost/contention.h"
#include "planner/cost/profile.h"

namespace braid::planner {

/// Bytes that go from one zone to another, and what they cost.
struct ZoneTraffic {
  double bytes = 0;
  double cost = 0;

  ZoneTraffic operator*(double times) const { return {bytes * times, cost * times}; }
  void operator+=(ZoneTraffic other) { *this = {bytes + other.bytes, cost + other.cost}; }
};

/// How often a collective's whole buffer passes over each link of a ring of `size` ranks.
double ring_trips(CollectiveKind kind, int size);

/// The links under some groups of ranks, all of one size, that each run a collective at the same moment. The
/// slowest link sets the speed, and groups that leave a node or a zone divide its link among them.
struct GroupLinks {
  int size = 1;
  bool leaves_node = false;
  double latency = 0;  ///< Of one trip around the ring, or of one point-to-point send.
  double seconds_per_byte = 0;
  bool uses_cores = false;  ///< Between the CPUs of one node, the ranks' own cores do the copying.
  Load load;                ///< Resources are numbered by node, then by machine, and then by pair of zones.
  ZoneTraffic crossings;    ///< Of all the groups, when one byte passes over each of their links.

  Route route(CollectiveKind kind) const { return {kind, size, leaves_node, crossings.bytes > 0}; }
  double seconds(const Profile& profile, Collective collective) const;
};

/// `ranks` holds the groups one after another, each of `size` ranks.
GroupLinks ring_links(const Profile& profile, std::span<const int> ranks, int size);

/// The same for groups in which each rank sends an equal part of its buffer to every other. They leave no
/// `load`, as a block waits for them.
GroupLinks all_to_all_links(const Profile& profile, std::span<const int> ranks, int size);

/// `ranks` holds pairs, in each of which the first sends to the second.
GroupLinks p2p_links(const Profile& profile, std::span<const int> ranks);

/// What some ranks take of their machines' cores while they compute.
Load compute_load(const Profile& profile, std::span<const int> ranks);

}  // namespace braid::planner
