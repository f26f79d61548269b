#include "checkpoints/replicas.h"

#include <algorithm>

namespace braid {

std::vector<Delivery> replication(const std::vector<int>& writers, int replicas, const Storage& storage) {
  std::vector<Delivery> deliveries;
  std::vector<int> received(storage.site_count());
  for (int hop = 1; hop < replicas; ++hop) {
    for (int shard = 0; shard < std::ssize(writers); ++shard) {
      const int site = (storage.site_of(writers[shard]) + hop) % storage.site_count();
      deliveries.push_back({shard, writers[shard], storage.rank_for(site, received[site]++)});
    }
  }
  return deliveries;
}

std::vector<Delivery> restoration(const Found& found, int replicas, const Storage& storage,
                                  const std::set<int>& leaving) {
  replicas = std::min(replicas, storage.site_count() - static_cast<int>(leaving.size()));
  std::vector<int64_t> load(storage.site_count());
  for (size_t shard = 0; shard < found.holders.size(); ++shard) {
    for (const int site : found.holders[shard]) load[site] += found.manifest.shards[shard].bytes;
  }
  std::vector<Delivery> deliveries;
  for (int shard = 0; shard < std::ssize(found.holders); ++shard) {
    const std::vector<int>& sources = found.holders[shard];
    std::vector<int64_t> open = load;
    for (const int site : sources) open[site] = INT64_MAX;
    for (const int site : leaving) open[site] = INT64_MAX;
    auto copies = std::ranges::count_if(sources, [&](int site) { return !leaving.contains(site); });
    for (; copies < replicas; ++copies) {
      const auto site = static_cast<int>(std::ranges::min_element(open) - open.begin());
      open[site] = INT64_MAX;
      load[site] += found.manifest.shards[shard].bytes;
      deliveries.push_back(
          {shard, storage.rank_for(sources[shard % sources.size()], shard), storage.rank_for(site, shard)});
    }
  }
  return deliveries;
}

}  // namespace braid
