// Tensor degrees by stage for a cluster that is too large to try them all.
#pragma once

#include "planner/search/rank_orders.h"

namespace braid::planner {

/// Plans with only their degrees and their `rank_order` set. Each kind of node takes a run of stages, with a
/// tensor degree of its own that divides the node's ranks. There are none unless the nodes differ in their
/// devices or their size.
std::vector<parallel::Plan> degrees_by_kind_of_node(const ModelSpec& spec, const Profile& profile,
                                                    const RankOrders& orders);

}  // namespace braid::planner
