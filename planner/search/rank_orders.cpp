#include "planner/search/rank_orders.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace braid::planner {
namespace {

// Up to these, every order of the ranks is tried, and every order of their kinds.
constexpr int most_ranks_to_permute = 4;
constexpr size_t most_kinds_to_permute = 3;

// By zone, its place in a chain that starts at the largest zone, and goes on over the fastest link each time.
std::vector<int> zone_chain(const Profile& profile) {
  std::vector<double> appeal(profile.zone_count());
  for (int rank = 0; rank < profile.rank_count(); ++rank) {
    ++appeal[profile.node_of(rank).zone];
  }
  std::vector<int> places(appeal.size(), -1);
  for (int place = 0; place < std::ssize(places); ++place) {
    const auto zone = std::ranges::max_element(appeal) - appeal.begin();
    places[zone] = place;
    for (size_t other = 0; other < places.size(); ++other) {
      appeal[other] = places[other] >= 0 ? -1 : profile.zone_links[zone][other].speed.bytes_per_second;
    }
  }
  return places;
}

}  // namespace

std::vector<Range> front_of(const std::vector<Range>& runs, int64_t count) {
  std::vector<Range> front;
  for (auto run = runs.begin(); run != runs.end() && count > 0; count -= run++->size()) {
    front.push_back({run->begin, std::min(run->end, run->begin + count)});
  }
  return front;
}

RankOrders::RankOrders(const Profile& profile, const std::vector<double>& speeds)
    : profile_(profile), node_sizes_(profile.node_sizes()) {
  std::map<std::tuple<int, int, int, double, double>, int> numbers;
  std::vector<int> examples;  // A rank of each kind.
  for (int rank = 0; rank < profile.rank_count(); ++rank) {
    const NodeProfile& node = profile.node_of(rank);
    const auto [number, is_new] = numbers.try_emplace({profile.ranks[rank].device, node_size(rank), node.zone,
                                                       node.network.bytes_per_second, node.price_per_hour},
                                                      examples.size());
    if (is_new) {
      examples.push_back(rank);
    }
    kinds_.push_back(number->second);
  }

  std::vector<int> by_node(profile.ranks.size());
  std::iota(by_node.begin(), by_node.end(), 0);
  std::ranges::stable_sort(by_node, {}, [&](int rank) { return profile.ranks[rank].node; });
  add(std::move(by_node));
  if (examples.size() > most_kinds_to_permute) {
    add_sorted_orders(examples, speeds);
  } else {
    std::vector<int> kinds(examples.size());
    std::iota(kinds.begin(), kinds.end(), 0);
    do {
      add_by_kinds(kinds);
    } while (std::ranges::next_permutation(kinds).found);
  }
  if (profile.rank_count() <= most_ranks_to_permute && examples.size() > 1) {
    add_every_order();
  }
}

void RankOrders::add(std::vector<int> order) {
  if (std::ranges::count(orders_, order) > 0) {
    return;
  }
  const std::vector<Range> runs = parallel::runs_of(order);
  runs_.push_back(runs.empty() ? std::vector<Range>{{0, std::ssize(order)}} : runs);
  orders_.push_back(std::move(order));
}

void RankOrders::add_by_kinds(const std::vector<int>& kinds) {
  std::vector<int> places(kinds.size());
  for (int place = 0; place < std::ssize(kinds); ++place) {
    places[kinds[place]] = place;
  }
  std::vector<int> order = orders_.front();
  std::ranges::stable_sort(order, {}, [&](int rank) { return places[kinds_[rank]]; });
  add(std::move(order));
}

// Ranks of one kind on one node are interchangeable, so they stay in their own order.
void RankOrders::add_every_order() {
  std::vector<int> order(profile_.ranks.size());
  std::iota(order.begin(), order.end(), 0);
  do {
    std::map<std::pair<int, int>, int> latest;
    if (std::ranges::all_of(order, [&](int rank) {
          return std::exchange(latest[{profile_.ranks[rank].node, kinds_[rank]}], rank) <= rank;
        })) {
      add(order);
    }
  } while (std::ranges::next_permutation(order).found);
}

// The fastest, largest, smallest or cheapest devices come first, within each zone or over all of them.
void RankOrders::add_sorted_orders(const std::vector<int>& examples, const std::vector<double>& speeds) {
  const auto speed = [&](int rank) { return speeds[profile_.ranks[rank].device]; };
  const auto memory = [&](int rank) { return static_cast<double>(profile_.device_of(rank).memory_bytes); };
  const std::vector<std::function<double(int)>> keys = {
      [&](int rank) { return -speed(rank); }, [&](int rank) { return -memory(rank); }, memory,
      [&](int rank) { return profile_.node_of(rank).price_per_hour / node_size(rank) / speed(rank); }};
  const std::vector<int> chain = zone_chain(profile_);
  std::vector<int> kinds(examples.size());
  for (const auto& key : keys) {
    for (const bool is_zone_first : {true, false}) {
      std::iota(kinds.begin(), kinds.end(), 0);
      std::ranges::stable_sort(kinds, {}, [&](int kind) {
        const int rank = examples[kind];
        const int place = chain[profile_.node_of(rank).zone];
        return std::tuple(is_zone_first ? place : 0, key(rank), place, -node_size(rank));
      });
      add_by_kinds(kinds);
    }
  }
}

// Each tensor group takes the first node that still has room for it. Those that find none share what is left.
std::vector<int> RankOrders::inside_nodes(const std::vector<int>& order, const parallel::Plan& plan) const {
  std::vector<Range> unused;  // Positions in the order, node by node.
  for (int64_t at = 0; at < std::ssize(order); ++at) {
    if (at == 0 || profile_.ranks[order[at]].node != profile_.ranks[order[at - 1]].node) {
      unused.push_back({at, at});
    }
    ++unused.back().end;
  }
  std::map<int, size_t> first_with_room;  // By degree.
  std::vector<int> ranks;
  for (int group = 0; group < plan.replicas() * plan.pipeline; ++group) {
    const int degree =
        plan.tensor_of(plan.placement == parallel::RankPlacement::data_first ? group / plan.replicas()
                                                                             : group % plan.pipeline);
    size_t& node = first_with_room[degree];
    while (node < unused.size() && unused[node].size() < degree) {
      ++node;
    }
    for (int member = 0; member < degree; ++member) {
      ranks.push_back(node < unused.size() ? order[unused[node].begin++] : -1);
    }
  }
  auto node = unused.begin();
  for (int& rank : ranks) {
    if (rank < 0) {
      node = std::find_if(node, unused.end(), [](Range left) { return !left.empty(); });
      rank = order[node->begin++];
    }
  }
  return ranks;
}

std::vector<std::vector<Range>> RankOrders::for_plan(const parallel::Plan& plan) const {
  const bool are_nodes_equal = std::ranges::min(node_sizes_) == largest_node();
  const bool may_straddle = plan.tensor > 1 && (!are_nodes_equal || !plan.stage_tensor.empty());
  std::vector<std::vector<Range>> choices;
  const auto offer = [&](std::vector<Range> runs) {
    if (runs.size() == 1 && runs.front().begin == 0) {
      runs.clear();
    }
    if (std::ranges::count(choices, runs) == 0) {
      choices.push_back(std::move(runs));
    }
  };
  for (size_t index = 0; index < orders_.size(); ++index) {
    offer(front_of(runs_[index], plan.ranks()));
    if (may_straddle) {
      offer(parallel::runs_of(inside_nodes(orders_[index], plan)));
    }
    // Among replicas alone, order matters only in how often their ring crosses between zones.
    if (plan.replicas() == profile_.rank_count() && profile_.zone_count() == 1) {
      break;
    }
  }
  return choices;
}

}  // namespace braid::planner
