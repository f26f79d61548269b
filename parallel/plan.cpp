#include "parallel/plan.h"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "support/text.h"

namespace braid {

std::vector<int> Plan::tensor_group(Place place) const {
  std::vector<int> group;
  for (place.tensor = 0; place.tensor < tensor; ++place.tensor) group.push_back(rank_at(place));
  return group;
}

std::vector<int> Plan::data_group(Place place) const {
  std::vector<int> group;
  for (place.replica = 0; place.replica < data; ++place.replica) group.push_back(rank_at(place));
  return group;
}

std::vector<int> Plan::stage_group(Place place, const std::vector<int>& stages) const {
  std::vector<int> group;
  for (const int stage : stages) {
    place.stage = stage;
    group.push_back(rank_at(place));
  }
  return group;
}

Range Plan::blocks_of(int stage) const {
  const int first = std::accumulate(stage_blocks.begin(), stage_blocks.begin() + stage, 0);
  return {first, first + stage_blocks[stage]};
}

bool Plan::recomputes(int block) const {
  return std::round((block + 1) * recompute) > std::round(block * recompute);
}

int Plan::micro_batch_count(int64_t batch) const {
  return static_cast<int>(ceil_div(ceil_div(batch, data), micro_batch));
}

std::vector<Range> Plan::micro_batches(int replica, int64_t samples, int count) const {
  const Range share = split(samples, {replica, data});
  std::vector<Range> parts;
  for (int index = 0; index < count; ++index) {
    const Range part = split(share.size(), {index, count});
    parts.push_back({share.begin + part.begin, share.begin + part.end});
  }
  return parts;
}

std::vector<int> even_stage_blocks(const ModelSpec& spec, int pipeline) {
  const int ends = pipeline <= spec.block_count() - 2 ? 1 : 0;
  std::vector<int> counts(pipeline);
  for (int stage = 0; stage < pipeline; ++stage) {
    counts[stage] = static_cast<int>(split(spec.block_count() - 2 * ends, {stage, pipeline}).size());
  }
  counts.front() += ends;
  counts.back() += ends;
  return counts;
}

std::optional<std::string> tensor_obstacle(const ModelSpec& spec, int tensor) {
  std::optional<std::string> obstacle;
  int64_t fewest = tensor;
  for (const ParameterSpec& parameter : spec.parameters) {
    if (!parameter.split) continue;
    const int64_t units = parameter.shape[parameter.split->axis] / parameter.split->granule;
    if (units >= fewest) continue;
    fewest = units;
    obstacle = fmt::format("the model has {}; use {} or fewer", counted(units, parameter.split->unit), units);
  }
  return obstacle;
}

std::string to_string(const Plan& plan) {
  std::string text = fmt::format("data {} x tensor {} x pipeline {}", plan.data, plan.tensor, plan.pipeline);
  if (plan.pipeline > 1) text += fmt::format(" (blocks {})", fmt::join(plan.stage_blocks, "+"));
  if (plan.data > 1) text += fmt::format(", ZeRO-{}", plan.zero);
  text += fmt::format(", micro-batch {}", plan.micro_batch);
  if (plan.recompute > 0) text += fmt::format(", recompute {:.0f}%", 100 * plan.recompute);
  return text;
}

}  // namespace braid
