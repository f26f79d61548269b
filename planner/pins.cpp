#include "planner/pins.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/text.h"

namespace braid {
namespace {

void check_against_model(const ModelSpec& spec, const Pins& pins) {
  const std::string blocks =
      fmt::format("the model has {} blocks (its layers, the embedding and the head)", spec.block_count());
  if (pins.tensor) {
    if (const auto obstacle = tensor_obstacle(spec, *pins.tensor)) {
      throw bad_input("{} is {}, but {}", pins.subject("tensor"), *pins.tensor, *obstacle);
    }
  }
  if (pins.pipeline > spec.block_count()) {
    throw bad_input("{} is {}, but {}; use {} or fewer", pins.subject("pipeline"), pins.pipeline.value_or(0),
                    blocks, spec.block_count());
  }
  if (!pins.stage_blocks) return;
  const std::vector<int>& counts = *pins.stage_blocks;
  if (std::accumulate(counts.begin(), counts.end(), int64_t{0}) != spec.block_count()) {
    throw bad_input("{} is {}, but {}; make them add up to that", pins.subject("stage_blocks"), counts,
                    blocks);
  }
  if (pins.pipeline && *pins.pipeline != std::ssize(counts)) {
    throw bad_input("{} is {}, but the pipeline has {}; give one number for each",
                    pins.subject("stage_blocks"), counts, counted(*pins.pipeline, "stage"));
  }
}

Error no_degrees(const ModelSpec& spec, const Pins& pins, int ranks) {
  std::vector<std::string> pinned;
  int64_t product = 1;
  const auto note = [&](const char* key, const auto& value, int64_t degree) {
    pinned.push_back(fmt::format("{} is {}", pins.subject(key), value));
    product *= degree;
  };
  if (pins.data) note("data", *pins.data, *pins.data);
  if (pins.tensor) note("tensor", *pins.tensor, *pins.tensor);
  if (pins.pipeline) note("pipeline", *pins.pipeline, *pins.pipeline);
  if (pins.stage_blocks && !pins.pipeline) {
    note("stage_blocks", *pins.stage_blocks, std::ssize(*pins.stage_blocks));
  }
  const bool all_pinned = pinned.size() == 3;
  const std::string rule =
      all_pinned || ranks % product != 0
          ? "data x tensor x pipeline must equal that"
          : fmt::format("the model's heads and {} blocks cannot be split over the rest", spec.block_count());
  return bad_input("{}, but the job has {}, and {}; start {}, or leave the degrees to the planner",
                   fmt::join(pinned, " and "), counted(ranks, "rank"), rule, counted(product, "rank"));
}

}  // namespace

Pins Pins::exactly(const Plan& plan) {
  return {
      plan.data, plan.tensor, plan.pipeline, plan.zero, plan.micro_batch, plan.recompute, plan.stage_blocks,
      {},        {}};
}

Pins Pins::over(const Pins& earlier) const {
  Pins merged = *this;
  const auto inherit = [&](auto... keys) {
    ((merged.*keys = merged.*keys ? merged.*keys : earlier.*keys), ...);
  };
  inherit(&Pins::zero, &Pins::micro_batch, &Pins::recompute, &Pins::memory_limit);
  if (!data && !tensor && !pipeline && !stage_blocks) {
    inherit(&Pins::data, &Pins::tensor, &Pins::pipeline, &Pins::stage_blocks);
  }
  merged.subjects.insert(earlier.subjects.begin(), earlier.subjects.end());
  return merged;
}

std::string Pins::subject(const std::string& key) const {
  const auto found = subjects.find(key);
  return found != subjects.end() ? found->second : "parallel." + key;
}

std::vector<Plan> possible_degrees(const ModelSpec& spec, const Pins& pins, int ranks) {
  check_against_model(spec, pins);
  std::vector<Plan> plans;
  for (int tensor = 1; tensor <= ranks && !tensor_obstacle(spec, tensor); ++tensor) {
    for (int pipeline = 1; pipeline <= std::min(ranks / tensor, spec.block_count()); ++pipeline) {
      const Plan plan{.data = ranks / tensor / pipeline, .tensor = tensor, .pipeline = pipeline};
      const bool keeps_pins = pins.data.value_or(plan.data) == plan.data &&
                              pins.tensor.value_or(tensor) == tensor &&
                              pins.pipeline.value_or(pipeline) == pipeline &&
                              (!pins.stage_blocks || std::ssize(*pins.stage_blocks) == pipeline);
      if (plan.ranks() == ranks && keeps_pins) plans.push_back(plan);
    }
  }
  if (plans.empty()) throw no_degrees(spec, pins, ranks);
  return plans;
}

}  // namespace braid
