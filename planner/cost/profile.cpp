#include "planner/cost/profile.h"

#include <algorithm>
#include <cmath>

namespace braid::planner {
namespace {

using Measurement = DeviceProfile::Measurement;

// Backward's cost as a multiple of forward's. Fused attention recomputes its scores.
constexpr double backward_attention_factor = 2.5;
constexpr double backward_other_factor = 1.5;

// The host and the device work side by side, so the slower sets the pace. Where the two are close, each
// holds up some of the operations.
double overlapped_seconds(double host, double device) {
  return std::sqrt(std::hypot(host * host, device * device));
}

PassSeconds from_rates(const Rates& rates, const BlockDescription& block) {
  const double bytes = static_cast<double>(block.streamed_bytes) + block.scores * rates.score_bytes;
  const double products = (block.flops - block.attention_flops) / rates.flops;
  const double backward_products = (block.backward_flops() - 2 * block.attention_flops) / rates.flops;
  const double attention = block.attention_flops / rates.attention_flops;
  const double rest = bytes / rates.memory_bytes + block.operations * rates.kernel_seconds;
  const double host = block.operations * rates.launch_seconds;
  const double recomputing = static_cast<double>(block.recomputed_bytes) / rates.memory_bytes;
  return {overlapped_seconds(host, products + attention + rest),
          overlapped_seconds(backward_other_factor * host, backward_products +
                                                               backward_attention_factor * attention +
                                                               backward_other_factor * rest + recomputing),
          block.weight_flops / rates.flops};
}

double distance(int64_t a, int64_t b) {
  return std::abs(std::log(static_cast<double>(a) / static_cast<double>(b)));
}

// At the nearest tensor degree, the measurements on either side of a micro-batch size, or the nearest twice.
std::pair<const Measurement*, const Measurement*> neighbours(const std::vector<Measurement>& all,
                                                             BlockShape shape) {
  const int degree = std::ranges::min(all, {}, [&](const Measurement& measured) {
                       return distance(measured.shape.tensor.parts, shape.tensor.parts);
                     }).shape.tensor.parts;
  const Measurement* below = nullptr;
  const Measurement* above = nullptr;
  for (const Measurement& measured : all) {
    const int64_t samples = measured.shape.samples;
    if (measured.shape.tensor.parts != degree) {
      continue;
    }
    if (samples <= shape.samples && (below == nullptr || samples > below->shape.samples)) {
      below = &measured;
    }
    if (samples >= shape.samples && (above == nullptr || samples < above->shape.samples)) {
      above = &measured;
    }
  }
  return {below != nullptr ? below : above, above != nullptr ? above : below};
}

}  // namespace

PassSeconds DeviceProfile::block_seconds(const ModelSpec& spec, int block, BlockShape shape,
                                         const BlockDescription& description) const {
  PassSeconds factor{1, 1};
  if (const auto kind = blocks.find(spec.blocks[block].kind); kind != blocks.end() && !kind->second.empty()) {
    const auto [below, above] = neighbours(kind->second, shape);
    const double gap = distance(below->shape.samples, above->shape.samples);
    const double along = gap > 0 ? distance(below->shape.samples, shape.samples) / gap : 0;
    factor = {};
    for (const auto& [measured, weight] : {std::pair(below, 1 - along), std::pair(above, along)}) {
      const PassSeconds expected = from_rates(rates, spec.describe(block, measured->shape));
      factor.forward += weight * measured->seconds.forward / expected.forward;
      factor.backward += weight * measured->seconds.backward / expected.backward;
    }
  }
  const PassSeconds seconds = from_rates(rates, description);
  return {slowdown * factor.forward * seconds.forward, slowdown * factor.backward * seconds.backward,
          slowdown * factor.backward * seconds.weights};
}

Profile Profile::with_slowdowns(const std::vector<double>& slowdowns) const {
  Profile slowed = *this;
  slowed.devices.clear();
  std::map<std::pair<int, double>, int> numbers;
  for (int rank = 0; rank < rank_count(); ++rank) {
    const auto [number, is_new] = numbers.try_emplace({ranks[rank].device, slowdowns[rank]}, numbers.size());
    if (is_new) {
      slowed.devices.emplace_back(device_of(rank)).slowdown *= slowdowns[rank];
    }
    slowed.ranks[rank].device = number->second;
  }
  return slowed;
}

Profile Profile::scaled(double compute_factor, double link_factor) const {
  Profile other = *this;
  const auto scale = [&](LinkSpeed& link) {
    link = {link.latency * link_factor, link.bytes_per_second / link_factor};
  };
  for (DeviceProfile& device : other.devices) {
    device.slowdown *= compute_factor;
  }
  for (NodeProfile& node : other.nodes) {
    scale(node.inside);
    scale(node.network);
  }
  for (std::vector<ZoneLink>& links : other.zone_links) {
    for (ZoneLink& link : links) {
      scale(link.speed);
    }
  }
  return other;
}

std::vector<int> Profile::node_sizes() const {
  std::vector<int> sizes(nodes.size());
  for (const Rank& rank : ranks) {
    ++sizes[rank.node];
  }
  return sizes;
}

double Profile::oversubscription(int rank) const {
  if (cores.empty()) {
    return 1;
  }
  const int machine = node_of(rank).machine;
  double threads = 0;
  for (int other = 0; other < rank_count(); ++other) {
    if (node_of(other).machine == machine) {
      threads += device_of(other).threads;
    }
  }
  return std::max(1.0, threads / cores[machine]);
}

}  // namespace braid::planner
