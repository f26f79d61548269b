// All that the planner knows of the machines. A cluster file derives it from data sheets, and a run measures
// it.
#pragma once

#include <algorithm>
#include <compare>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/plan/spec.h"

namespace braid::planner {

struct PassSeconds {
  double forward = 0;
  double backward = 0;
  double weights = 0;  ///< The part of backward that goes with the weights' gradients that may be deferred.
};

/// What a device sustains in the job's precision.
struct Rates {
  double flops = 50e9;
  double attention_flops = 25e9;
  double memory_bytes = 10e9;
  double update_bytes = 10e9;    ///< The optimizer's traffic.
  double score_bytes = 0;        ///< Traffic for each attention score, where attention is not fused.
  double kernel_seconds = 1e-5;  ///< The least that the device spends on an operation.
  double launch_seconds = 0;     ///< What the host spends on one, while a GPU works on those before it.
  /// The part of a transfer's time that a GPU loses, as the transfer takes some of its cores.
  double interference = 0;
  double host_bytes = 20e9;  ///< Between a GPU and its host, one way at a time. This is PCIe 4.
};

struct DeviceProfile {
  struct Measurement {
    BlockShape shape;
    PassSeconds seconds;
  };

  std::string name;
  Rates rates;
  int64_t memory_bytes = 0;   ///< What one rank may use.
  int64_t process_bytes = 0;  ///< The part of that which goes to code, libraries and the transport.
  /// The part that no plan may count on, in case the process grows by more than expected.
  int64_t reserve_bytes = 0;
  int threads = 0;      ///< The cores that a rank computes on. None if it is a GPU.
  double slowdown = 1;  ///< Of real steps, against the times below.
  std::map<std::string, std::vector<Measurement>> blocks;  ///< By kind of block, each with cores to itself.

  std::optional<int64_t> spare_host_bytes;  ///< What a rank on a GPU may offload to, if that is known.

  /// A block's arithmetic, without its collectives. The measurements of the nearest shapes correct the rates.
  PassSeconds block_seconds(const ModelSpec& spec, int block, BlockShape shape,
                            const BlockDescription& description) const;
};

/// One direction of a connection.
struct LinkSpeed {
  double latency = 2e-5;
  double bytes_per_second = 2e9;

  bool operator==(const LinkSpeed&) const = default;
};

struct NodeProfile {
  LinkSpeed inside;   ///< For each of its ranks.
  LinkSpeed network;  ///< For all of them together.
  int machine = 0;    ///< Nodes that are containers on one machine share its cores.
  double price_per_hour = 0;
  int zone = 0;
  std::string name;  ///< Of a running job's node.
};

/// What joins two zones. All the traffic between their nodes shares it.
struct ZoneLink {
  LinkSpeed speed;
  double price_per_byte = 0;
};

/// A kind of collective over groups of one size.
struct Route {
  CollectiveKind kind = CollectiveKind::all_reduce;
  int size = 1;
  bool leaves_node = false;
  bool leaves_zone = false;

  auto operator<=>(const Route&) const = default;
};

struct Profile {
  struct Rank {
    int device = 0;
    int node = 0;
  };

  /// A measured collective's times, over those of a ring on the same links.
  struct Correction {
    double latency = 1;
    double transfer = 1;
  };

  std::vector<DeviceProfile> devices;  ///< Ranks that are alike share one.
  std::vector<NodeProfile> nodes;
  std::vector<Rank> ranks;
  std::vector<double> cores;  ///< By machine. Empty if the ranks are GPUs.
  std::map<Route, Correction> collectives;
  /// By zone, its link to each zone. Empty if the network is flat.
  std::vector<std::vector<ZoneLink>> zone_links;

  bool is_of_gpus() const { return cores.empty(); }
  int rank_count() const { return static_cast<int>(ranks.size()); }
  int zone_count() const { return std::max(1, static_cast<int>(zone_links.size())); }
  const DeviceProfile& device_of(int rank) const { return devices[ranks[rank].device]; }
  const NodeProfile& node_of(int rank) const { return nodes[ranks[rank].node]; }

  /// By node, how many ranks it has.
  std::vector<int> node_sizes() const;
  /// How many times longer a rank computes while all the others do. Over 1 if threads outnumber cores.
  double oversubscription(int rank) const;

  /// The same, with each rank slower by its factor in `slowdowns`. Stragglers get devices of their own.
  Profile with_slowdowns(const std::vector<double>& slowdowns) const;
  /// The same, with the times of all devices and of all links multiplied by these.
  Profile scaled(double compute_factor, double link_factor) const;
};

}  // namespace braid::planner
