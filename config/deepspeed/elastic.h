// The batch size that DeepSpeed's elasticity chooses.
#pragma once

#include <cstdint>
#include <vector>

namespace braid::config::deepspeed {

struct Elasticity {
  std::vector<int64_t> micro_batches;  ///< None may be larger than a node's part of `max_batch`.
  int64_t max_batch = 1;
  int64_t min_devices = 1;
  int64_t max_devices = 10000;
  bool prefers_larger = true;
  int64_t devices_per_node = 1;  ///< Devices join and leave a node at a time.
  int64_t replicas_per_node = 1;
};

struct ElasticBatch {
  int64_t samples = 0;
  std::vector<int64_t> replica_counts;  ///< Those that divide it into whole micro-batches, in rising order.
};

/// Of the highly composite multiples of each micro-batch, and of their least common multiple, the one that
/// suits the most numbers of devices.
ElasticBatch elastic_batch(const Elasticity& rules);

}  // namespace braid::config::deepspeed
