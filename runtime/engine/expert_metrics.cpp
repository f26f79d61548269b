#include "runtime/engine/expert_metrics.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace braid::runtime {

ExpertLoads expert_loads(const ModelSpec& spec, const at::Tensor& counts) {
  ExpertLoads loads;
  for (const ExpertLayerSpec& layer : spec.expert_layers) {
    const double* first = counts.const_data_ptr<double>() + std::ssize(loads) * counts.size(1);
    const double total = std::max(1.0, std::reduce(first, first + layer.experts));
    for (double& load : loads.emplace_back(first, first + layer.experts)) {
      load *= static_cast<double>(layer.experts) / total;
    }
  }
  return loads;
}

std::pair<double, double> load_range(const ExpertLoads& loads) {
  std::pair range(1.0, 1.0);
  for (const double load : loads | std::views::join) {
    range = {std::min(range.first, load), std::max(range.second, load)};
  }
  return range;
}

}  // namespace braid::runtime
