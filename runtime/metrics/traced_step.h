// timeline.json, in which a run keeps one recent step for its report.
#pragma once

#include <filesystem>
#include <optional>

#include "planner/cost/timeline.h"

namespace braid::runtime {

struct TracedStep {
  int64_t step = 0;
  std::vector<planner::Timeline> measured;
  std::vector<planner::Timeline> predicted;
};

void write_traced_step(const std::filesystem::path& output_dir, const TracedStep& traced);
std::optional<TracedStep> read_traced_step(const std::filesystem::path& output_dir);

}  // namespace braid::runtime
