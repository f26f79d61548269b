// Machines as a cluster file describes them.
#pragma once

#include <array>
#include <optional>

#include "planner/cost/device_catalog.h"
#include "planner/cost/profile.h"
#include "support/precision.h"

namespace braid::planner {

/// How far software falls short of a data sheet. These are what calibration fits.
struct CostConstants {
  double matmul_efficiency = 0.75;
  double attention_efficiency = 0.5;  ///< This too is of the peak for matrix products.
  double memory_efficiency = 0.7;
  double update_efficiency = 0.7;  ///< Of the memory's bandwidth, in the optimizer.
  double link_efficiency = 0.75;
  double network_efficiency = 0.8;
  double interference = 0.2;
  double score_passes = 0;  ///< How often each attention score is read or written. Braid stores none.
  double kernel_microseconds = 10;
  double launch_microseconds = 25;
  double link_microseconds = 4;  ///< The latency of a hop.
  double network_microseconds = 15;
};

struct ConstantKey {
  const char* name;
  double CostConstants::* value;
  bool is_efficiency = false;  ///< It is a fraction of a peak rate, and so must be positive.
};

inline constexpr std::array constant_keys = {
    ConstantKey{"matmul_efficiency", &CostConstants::matmul_efficiency, /*is_efficiency=*/true},
    ConstantKey{"attention_efficiency", &CostConstants::attention_efficiency, /*is_efficiency=*/true},
    ConstantKey{"memory_efficiency", &CostConstants::memory_efficiency, /*is_efficiency=*/true},
    ConstantKey{"update_efficiency", &CostConstants::update_efficiency, /*is_efficiency=*/true},
    ConstantKey{"link_efficiency", &CostConstants::link_efficiency, /*is_efficiency=*/true},
    ConstantKey{"network_efficiency", &CostConstants::network_efficiency, /*is_efficiency=*/true},
    ConstantKey{"interference", &CostConstants::interference},
    ConstantKey{"score_passes", &CostConstants::score_passes},
    ConstantKey{"kernel_microseconds", &CostConstants::kernel_microseconds},
    ConstantKey{"launch_microseconds", &CostConstants::launch_microseconds},
    ConstantKey{"link_microseconds", &CostConstants::link_microseconds},
    ConstantKey{"network_microseconds", &CostConstants::network_microseconds}};

/// Nodes that are alike.
struct NodeGroup {
  DeviceDataSheet device;
  int count = 1;
  int devices = 1;                ///< On each node.
  std::optional<double> network;  ///< Bytes a second, for each node. A cluster of one node needs none.
  std::optional<int64_t> host_memory;
  std::optional<double> price_per_hour;
  CostConstants constants;
  std::string zone;  ///< Empty if the cluster has none.

  /// As many of a node's devices as its host has the memory to run a rank for.
  int usable_devices() const;
};

/// What joins two zones, alike in both directions.
struct ClusterLink {
  std::array<std::string, 2> zones;
  double bandwidth = 0;  ///< Bytes a second, one way, for all their nodes together.
  std::optional<double> latency_seconds;
  double price_per_gb = 0;
};

struct Cluster {
  std::vector<NodeGroup> groups;   ///< Ranks are numbered in this order, node by node.
  std::vector<ClusterLink> links;  ///< One for each pair of zones.
};

/// What a rank on a GPU takes of its host's memory, for CUDA's libraries and its own code.
inline constexpr int64_t host_bytes_per_rank = int64_t{3} << 30;

/// What is set aside on a GPU for the buffers of one plan's groups, or of a switch.
int64_t nccl_allowance(int64_t memory_bytes, int ranks);
/// What CUDA and NCCL take of a GPU's memory once a plan runs, beyond a fresh context.
int64_t gpu_growth_bytes(int64_t memory_bytes, int ranks);

Rates rates_of(const DeviceDataSheet& device, const CostConstants& constants, Precision precision);

/// It has one device for each group.
Profile profile_of(const Cluster& cluster, Precision precision);

}  // namespace braid::planner
