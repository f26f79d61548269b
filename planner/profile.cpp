#include "planner/profile.h"

#include <algorithm>

namespace braid {
namespace {

double estimated_forward(const Profile& profile, const ModelSpec& spec, int block, BlockShape shape) {
  constexpr double call_overhead = 1e-4;
  const BlockDescription description = spec.describe(block, shape);
  return call_overhead + description.flops / profile.flops_per_second +
         static_cast<double>(description.streamed_bytes) / profile.memory_bytes_per_second;
}

double ratio(int64_t a, int64_t b) {
  return static_cast<double>(std::max(a, b)) / static_cast<double>(std::min(a, b));
}

}  // namespace

PassSeconds Profile::block_seconds(const ModelSpec& spec, int block, BlockShape shape) const {
  if (shape.samples == 0) return {};
  const double estimate = estimated_forward(*this, spec, block, shape);
  const auto [first, last] = blocks.equal_range(spec.blocks[block].kind);
  if (first == last) return {estimate, 2 * estimate};
  const Measurement& nearest = std::ranges::min_element(first, last, {}, [&](const auto& entry) {
                                 const BlockShape& measured = entry.second.shape;
                                 return std::pair(ratio(measured.tensor.parts, shape.tensor.parts),
                                                  ratio(measured.samples, shape.samples));
                               })->second;
  const double scale = estimate / estimated_forward(*this, spec, block, nearest.shape);
  return {nearest.seconds.forward * scale, nearest.seconds.backward * scale};
}

Link Profile::link(const Route& route) const {
  if (const auto found = links.find(route); found != links.end()) return found->second;
  constexpr double hop_seconds = 2e-5;
  if (route.kind == CollectiveKind::exchange) {
    return {hop_seconds, 1 / link_bytes_per_second, links_use_cores};
  }
  const double hops = (route.kind == CollectiveKind::all_reduce ? 2.0 : 1.0) * (route.size - 1);
  return {hops * hop_seconds, hops / route.size / link_bytes_per_second, links_use_cores};
}

}  // namespace braid
