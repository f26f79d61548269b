#include "checkpoints/storage/replicas.h"

#include <algorithm>

namespace braid {

std::vector<Delivery> replication(const std::vector<int>& writers, int replicas, const Storage& storage,
                                  const std::set<int>& excluded) {
  std::vector<int> sites;
  for (int site = 0; site < storage.site_count(); ++site) {
    if (!excluded.contains(site)) {
      sites.push_back(site);
    }
  }
  std::vector<Delivery> deliveries;
  std::vector<int> received(storage.site_count());
  for (int hop = 0; hop < std::min<int64_t>(replicas, std::ssize(sites)); ++hop) {
    for (int shard = 0; shard < std::ssize(writers); ++shard) {
      const int own = storage.site_of(writers[shard]);
      const int site = sites[(std::ranges::lower_bound(sites, own) - sites.begin() + hop) % sites.size()];
      if (site != own) {
        deliveries.push_back({shard, writers[shard], storage.rank_for(site, received[site]++)});
      }
    }
  }
  return deliveries;
}

std::vector<Delivery> restoration(const CheckpointInfo& found, int replicas, const Storage& storage,
                                  const std::set<int>& excluded) {
  replicas = std::min(replicas, storage.site_count() - static_cast<int>(excluded.size()));
  std::vector<int64_t> load(storage.site_count());
  for (size_t shard = 0; shard < found.holders.size(); ++shard) {
    for (const int site : found.holders[shard]) {
      load[site] += found.manifest.shards[shard].bytes;
    }
  }
  std::vector<Delivery> deliveries;
  for (int shard = 0; shard < std::ssize(found.holders); ++shard) {
    const std::vector<int>& sources = found.holders[shard];
    std::vector<int64_t> open = load;
    for (const int site : sources) {
      open[site] = INT64_MAX;
    }
    for (const int site : excluded) {
      open[site] = INT64_MAX;
    }
    auto copies = std::ranges::count_if(sources, [&](int site) { return !excluded.contains(site); });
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
