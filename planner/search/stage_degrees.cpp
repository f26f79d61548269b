#include "planner/search/stage_degrees.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace braid::planner {
namespace {

// With more combinations of degrees than this, only those that cap all nodes' degrees alike are tried.
constexpr size_t most_combinations = 256;

// A number of replicas is tried only if it leaves at most one part in this many of the ranks idle.
constexpr int idle_divisor = 8;

using NodeType = std::pair<int, int>;  // A device, and the ranks on each node.
using Assignment = std::map<NodeType, int>;

// Consecutive ranks of an order that are of one kind.
struct Segment {
  NodeType type;
  std::vector<Range> runs;
  int size = 0;
};

void append(std::vector<Range>& runs, Range run) {
  if (!runs.empty() && runs.back().end == run.begin) {
    runs.back().end = run.end;
  } else {
    runs.push_back(run);
  }
}

std::vector<Segment> segments_of(const std::vector<int>& order, const Profile& profile,
                                 const RankOrders& orders) {
  std::vector<Segment> segments;
  for (size_t at = 0; at < order.size(); ++at) {
    const int rank = order[at];
    if (at == 0 || orders.kind_of(rank) != orders.kind_of(order[at - 1])) {
      segments.push_back({.type = {profile.ranks[rank].device, orders.node_size(rank)}});
    }
    append(segments.back().runs, {rank, rank + 1});
    ++segments.back().size;
  }
  return segments;
}

std::vector<int> divisors_of(int number, int most) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) {
      divisors.push_back(divisor);
    }
  }
  return divisors;
}

std::set<Assignment> capped_assignments(const std::set<NodeType>& types, int most_degree) {
  std::set<Assignment> all;
  for (int cap = 2; cap <= most_degree; ++cap) {
    Assignment assignment;
    for (const NodeType& type : types) {
      assignment[type] = divisors_of(type.second, cap).back();
    }
    all.insert(std::move(assignment));
  }
  return all;
}

std::set<Assignment> assignments_for(const std::set<NodeType>& types, int most_degree) {
  std::set<Assignment> all{{}};
  for (const NodeType& type : types) {
    for (Assignment assignment : std::exchange(all, {})) {
      for (const int degree : divisors_of(type.second, most_degree)) {
        assignment[type] = degree;
        all.insert(assignment);
      }
    }
    if (all.size() > most_combinations) {
      return capped_assignments(types, most_degree);
    }
  }
  return all;
}

// Each segment has as many stages as it has ranks for.
parallel::Plan plan_for(const std::vector<Segment>& segments, const Assignment& degrees, int replicas) {
  parallel::Plan plan{.data = replicas};
  std::vector<int> stage_tensor;
  for (const Segment& segment : segments) {
    const int degree = degrees.at(segment.type);
    const int stages = segment.size / degree / replicas;
    stage_tensor.insert(stage_tensor.end(), stages, degree);
    for (const Range run : front_of(segment.runs, int64_t{stages} * degree * replicas)) {
      append(plan.rank_order, run);
    }
  }
  plan.set_stage_tensor(std::move(stage_tensor));
  if (plan.rank_order.size() == 1 && plan.rank_order.front().begin == 0) {
    plan.rank_order.clear();
  }
  return plan;
}

// Those that fill some segment exactly, and do not make more stages than there are blocks.
std::set<int> replica_counts(const std::vector<Segment>& segments, const Assignment& degrees, int blocks) {
  std::set<int> counts;
  for (const Segment& segment : segments) {
    const int groups = segment.size / degrees.at(segment.type);
    for (const int stages : divisors_of(groups, blocks)) {
      counts.insert(groups / stages);
    }
  }
  std::erase_if(counts, [&](int replicas) {
    int stages = 0;
    for (const Segment& segment : segments) {
      stages += segment.size / degrees.at(segment.type) / replicas;
    }
    return stages > blocks;
  });
  return counts;
}

}  // namespace

std::vector<parallel::Plan> degrees_by_kind_of_node(const ModelSpec& spec, const Profile& profile,
                                                    const RankOrders& orders) {
  std::set<NodeType> types;
  for (int rank = 0; rank < profile.rank_count(); ++rank) {
    types.emplace(profile.ranks[rank].device, orders.node_size(rank));
  }
  std::vector<parallel::Plan> plans;
  if (types.size() == 1) {
    return plans;
  }
  const std::set<Assignment> assignments =
      assignments_for(types, parallel::largest_tensor_degree(spec, orders.largest_node()));
  for (const std::vector<int>& order : orders.all()) {
    const std::vector<Segment> segments = segments_of(order, profile, orders);
    if (std::ssize(segments) > spec.block_count()) {
      continue;
    }
    for (const Assignment& degrees : assignments) {
      for (const int replicas : replica_counts(segments, degrees, spec.block_count())) {
        parallel::Plan plan = plan_for(segments, degrees, replicas);
        if (!plan.stage_tensor.empty() &&
            (profile.rank_count() - plan.ranks()) * idle_divisor <= profile.rank_count()) {
          plans.push_back(std::move(plan));
        }
      }
    }
  }
  return plans;
}

}  // namespace braid::planner
