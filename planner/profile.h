#pragma once

#include <compare>
#include <map>
#include <string>

#include "parallel/plan.h"

namespace braid {

struct PassSeconds {
  double forward = 0;
  double backward = 0;
};

/// A collective over groups of `size` ranks that are `stride` apart.
struct Route {
  CollectiveKind kind = CollectiveKind::all_reduce;
  int size = 1;
  int stride = 1;

  auto operator<=>(const Route&) const = default;
};

inline Route tensor_route(const Plan& plan, CollectiveKind kind) { return {kind, plan.tensor, 1}; }
inline Route data_route(const Plan& plan, CollectiveKind kind) { return {kind, plan.data, plan.tensor}; }
inline Route pipeline_route(const Plan& plan) {
  return {CollectiveKind::exchange, plan.pipeline, plan.data * plan.tensor};
}

struct Link {
  double latency = 0;
  double seconds_per_byte = 0;
  bool uses_cores = true;  ///< Within a node the ranks' own cores do the copying, so compute cannot hide it.

  double seconds(int64_t bytes) const { return latency + static_cast<double>(bytes) * seconds_per_byte; }
};

/// How long things take on the machines at hand. It starts as rough rates, and measurements replace them.
struct Profile {
  struct Measurement {
    BlockShape shape;
    PassSeconds seconds;
  };

  double flops_per_second = 50e9;
  double memory_bytes_per_second = 10e9;
  double update_seconds_per_element = 3e-9;
  double link_bytes_per_second = 2e9;
  bool links_use_cores = true;
  double correction = 1;  ///< A real step's time, over the simulator's for the same plan.
  std::multimap<std::string, Measurement> blocks;  ///< By kind of block.
  std::map<Route, Link> links;

  /// The nearest measurement of the block's kind, scaled by the two shapes' arithmetic and traffic.
  PassSeconds block_seconds(const ModelSpec& spec, int block, BlockShape shape) const;
  Link link(const Route& route) const;
};

}  // namespace braid
