// The orders in which a plan may take a cluster's ranks.
#pragma once

#include <vector>

#include "parallel/plan/plan.h"
#include "planner/cost/profile.h"

namespace braid::planner {

/// Ranks are of one *kind* if their devices are alike, on nodes of one size, network, price and zone. Each
/// order keeps a kind together, and within that a node, so that neighbours in a plan share the fastest links.
/// On a very small cluster every order is tried. The profile must outlive it.
class RankOrders {
 public:
  /// `speeds` is by device.
  RankOrders(const Profile& profile, const std::vector<double>& speeds);

  /// Each has all the ranks. The first goes node by node.
  const std::vector<std::vector<int>>& all() const { return orders_; }
  int kind_of(int rank) const { return kinds_[rank]; }
  int node_size(int rank) const { return node_sizes_[profile_.ranks[rank].node]; }
  int largest_node() const { return std::ranges::max(node_sizes_); }

  /// The values of `Plan::rank_order` that are worth trying for a plan's degrees and placement: the front of
  /// each order, and the same with ranks skipped so that tensor groups stay inside nodes.
  std::vector<std::vector<Range>> for_plan(const parallel::Plan& plan) const;

 private:
  void add(std::vector<int> order);
  void add_by_kinds(const std::vector<int>& kinds);
  void add_every_order();
  void add_sorted_orders(const std::vector<int>& examples, const std::vector<double>& speeds);
  std::vector<int> inside_nodes(const std::vector<int>& order, const parallel::Plan& plan) const;

  const Profile& profile_;
  std::vector<int> node_sizes_;
  std::vector<int> kinds_;  // By rank.
  std::vector<std::vector<int>> orders_;
  std::vector<std::vector<Range>> runs_;  // Of each order.
};

/// The first `count` ranks of some runs.
std::vector<Range> front_of(const std::vector<Range>& runs, int64_t count);

}  // namespace braid::planner
