// timeline.json, in which a run keeps one recent step for its report.
#pragma once

#include <filesystem>
#include <optional>

#include "planner/cost/timeline.h"

namespace braid {

struct TracedStep {
  int64_t step = 0;
  std::vector<Timeline> measured;
  std::vector<Timeline> predicted;
};

void write_traced_step(const std::filesystem::path& output_dir, const TracedStep& traced);
std::optional<TracedStep> read_traced_step(const std::filesystem::path& output_dir);

}  // namespace braid
