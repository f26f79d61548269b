// Finds a running job's zones from the links between some pairs of its nodes.
#pragma once

#include <vector>

#include "planner/cost/profile.h"

namespace braid::planner {

/// Nodes are timed in rounds, each with one partner. The first few rounds pair them in ever different ways,
/// and fast links join nodes into groups. Later rounds pair only groups that have not yet met, so the number
/// of rounds grows with the zones and hardly with the nodes.
class NetworkSurvey {
 public:
  using Pair = std::pair<int, int>;

  explicit NetworkSurvey(int nodes) : nodes_(nodes) {}

  /// The pairs to time at the same moment. Empty once the survey is complete.
  std::vector<Pair> next_round() const;
  void record_round(const std::vector<Pair>& pairs, const std::vector<LinkSpeed>& links);

  /// Sets each node's network and zone, and the links between zones.
  void apply_to(Profile& profile) const;

 private:
  struct Measurement {
    Pair nodes;
    LinkSpeed link;
    int round = 0;
  };

  std::vector<LinkSpeed> best_links() const;
  std::vector<int> groups() const;
  std::vector<int> zones() const;
  ZoneLink link_between(const std::vector<int>& zones, int first, int second) const;

  int nodes_;
  int rounds_ = 0;
  std::vector<Measurement> measurements_;
};

/// "(a, c) and (b, d)": the names of each zone's nodes. Empty if the network is flat.
std::string zones_text(const Profile& profile);

}  // namespace braid::planner
