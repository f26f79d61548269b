#include "config/deepspeed/elastic.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

namespace braid::config::deepspeed {
namespace {

// Each has more divisors than any smaller number. DeepSpeed goes no further.
constexpr std::array<int64_t, 38> highly_composite = {
    1,     2,     4,     6,      12,     24,     36,     48,     60,     120,    180,    240,   360,
    720,   840,   1260,  1680,   2520,   5040,   7560,   10080,  15120,  20160,  25200,  27720, 45360,
    50400, 55440, 83160, 110880, 166320, 221760, 277200, 332640, 498960, 554400, 665280, 720720};

std::set<int64_t> node_counts(int64_t samples, const Elasticity& rules) {
  const int64_t least = rules.min_devices / rules.devices_per_node;
  const int64_t most =
      rules.max_devices >= rules.devices_per_node ? rules.max_devices / rules.devices_per_node : samples;
  std::set<int64_t> counts;
  for (const int64_t micro_batch : rules.micro_batches) {
    const int64_t parts = samples % micro_batch == 0 ? samples / micro_batch : 0;
    for (int64_t divisor = 1; divisor * divisor <= parts; ++divisor) {
      if (parts % divisor == 0) {
        counts.insert({divisor, parts / divisor});
      }
    }
  }
  std::erase_if(counts, [&](int64_t count) { return count < least || count > most; });
  return counts;
}

}  // namespace

ElasticBatch elastic_batch(const Elasticity& rules) {
  const int64_t most = rules.max_batch / rules.replicas_per_node;
  std::vector<int64_t> bases = rules.micro_batches;
  int64_t common = 1;
  for (const int64_t base : bases) {
    common = common > most ? common : std::lcm(common, base);
  }
  if (common <= most) {
    bases.push_back(common);
  }

  std::vector<int64_t> candidates;
  candidates.reserve(bases.size());
  for (const int64_t base : bases) {
    candidates.push_back(base * *(std::ranges::upper_bound(highly_composite, most / base) - 1));
  }
  const int64_t best = std::ranges::max(candidates, {}, [&](int64_t samples) {
    return std::pair(node_counts(samples, rules).size(), rules.prefers_larger ? samples : -samples);
  });

  ElasticBatch batch{best * rules.replicas_per_node, {}};
  for (const int64_t nodes : node_counts(best, rules)) {
    batch.replica_counts.push_back(nodes * rules.replicas_per_node);
  }
  return batch;
}

}  // namespace braid::config::deepspeed
