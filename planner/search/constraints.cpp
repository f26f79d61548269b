#include "planner/search/constraints.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/text.h"

namespace braid::planner {
namespace {

void check_against_model(const ModelSpec& spec, const parallel::PlanConstraints& constraints) {
  const std::string blocks =
      fmt::format("the model has {} blocks (its layers, the embedding and the head)", spec.block_count());
  if (constraints.tensor) {
    if (const auto obstacle = parallel::tensor_obstacle(spec, *constraints.tensor)) {
      throw bad_input("{} is {}, but {}", constraints.subject("tensor"), *constraints.tensor, *obstacle);
    }
  }
  if (constraints.pipeline > spec.block_count()) {
    throw bad_input("{} is {}, but {}; use {} or fewer", constraints.subject("pipeline"),
                    constraints.pipeline.value_or(0), blocks, spec.block_count());
  }
  if (!constraints.stage_blocks) {
    return;
  }
  const std::vector<int>& counts = *constraints.stage_blocks;
  if (std::accumulate(counts.begin(), counts.end(), int64_t{0}) != spec.block_count()) {
    throw bad_input("{} is {}, but {}; make them add up to that", constraints.subject("stage_blocks"), counts,
                    blocks);
  }
  if (constraints.pipeline && *constraints.pipeline != std::ssize(counts)) {
    throw bad_input("{} is {}, but the pipeline has {}; give one number for each",
                    constraints.subject("stage_blocks"), counts, counted(*constraints.pipeline, "stage"));
  }
}

void check_recompute(const ModelSpec& spec, const parallel::PlanConstraints& constraints) {
  if (!constraints.stage_recompute) {
    return;
  }
  const std::vector<int>& counts = *constraints.stage_recompute;
  const std::string found = fmt::format("{} is {}", constraints.subject("stage_recompute"), counts);
  if (!constraints.stage_blocks || constraints.stage_blocks->size() != counts.size()) {
    throw bad_input("{}, but it goes with stage_blocks; give both, with one number for each stage", found);
  }
  const parallel::Plan cut{.stage_blocks = *constraints.stage_blocks};
  for (int stage = 0; stage < std::ssize(counts); ++stage) {
    const int64_t layers = parallel::layers_among(cut.blocks_of(stage), spec.block_count()).size();
    if (counts[stage] > layers) {
      throw bad_input("{}, but stage {} has {}", found, stage, counted(layers, "layer"));
    }
  }
  const int total = std::accumulate(counts.begin(), counts.end(), 0);
  if (constraints.recompute &&
      parallel::recomputed_count({1, spec.block_count() - 1}, *constraints.recompute) != total) {
    throw bad_input("{}, which is {} of {}, but {} is {}; remove one of the two", found, total,
                    counted(spec.block_count() - 2, "layer"), constraints.subject("recompute"),
                    *constraints.recompute);
  }
}

void check_shares(int64_t batch, const parallel::PlanConstraints& constraints) {
  if (!constraints.replica_batches) {
    return;
  }
  const std::vector<int64_t>& shares = *constraints.replica_batches;
  const std::string found = fmt::format("{} is {}", constraints.subject("replica_batches"), shares);
  if (std::accumulate(shares.begin(), shares.end(), int64_t{0}) != batch) {
    throw bad_input("{}, but train.batch is {}; make them add up to that", found, batch);
  }
  if (constraints.data && *constraints.data != std::ssize(shares)) {
    throw bad_input("{}, but the plan has {}; give one number for each", found,
                    counted(*constraints.data, "replica"));
  }
}

bool zero_group_suits(const parallel::PlanConstraints& constraints, int replicas) {
  const int group = constraints.zero == 0 ? 0 : constraints.zero_group.value_or(0);
  return group == 0 || group >= replicas || replicas % group == 0;
}

void check_zero_group(const parallel::PlanConstraints& constraints) {
  if (!constraints.data || zero_group_suits(constraints, *constraints.data)) {
    return;
  }
  throw bad_input("{} is {}, but the plan has {}; give a number that divides them, or 0 for all",
                  constraints.subject("zero_group"), constraints.zero_group.value_or(0),
                  counted(*constraints.data, "replica"));
}

void check_groups(int64_t group, int64_t batch, const parallel::PlanConstraints& constraints) {
  const std::string rule =
      fmt::format("the model normalises over groups of {} samples (model.norm_group)", group);
  if (constraints.micro_batch && *constraints.micro_batch < std::min(group, batch)) {
    throw bad_input("{} is {}, but {}; raise the one, or lower the other", constraints.subject("micro_batch"),
                    *constraints.micro_batch, rule);
  }
  if (!constraints.replica_batches) {
    return;
  }
  parallel::Plan shared{.replica_batches = *constraints.replica_batches, .sample_group = group};
  shared.align_to_sample_groups();
  if (shared.replica_batches == *constraints.replica_batches) {
    return;
  }
  throw bad_input("{} is {}, but {}; give whole groups, such as {}", constraints.subject("replica_batches"),
                  *constraints.replica_batches, rule, shared.replica_batches);
}

}  // namespace

void check_constraints(const ModelSpec& spec, int64_t batch, const parallel::PlanConstraints& constraints) {
  check_against_model(spec, constraints);
  check_recompute(spec, constraints);
  check_shares(batch, constraints);
  check_zero_group(constraints);
  check_groups(spec.sample_group, batch, constraints);
}

Error no_degrees_error(const ModelSpec& spec, const parallel::PlanConstraints& constraints, int ranks,
                       const std::string& holder) {
  parallel::PlanConstraints ungrouped = constraints;
  ungrouped.zero_group.reset();
  if (const std::vector<parallel::Plan> plans = possible_degrees(spec, ungrouped, ranks); !plans.empty()) {
    return bad_input("{} is {}, but a plan for {} has {}; give a number that divides them, or 0 for all",
                     constraints.subject("zero_group"), constraints.zero_group.value_or(0),
                     counted(ranks, "rank"), counted(plans.front().data, "replica"));
  }
  std::vector<std::string> pinned;
  int64_t product = 1;
  const auto note = [&](const char* key, const auto& value, int64_t degree) {
    pinned.push_back(fmt::format("{} is {}", constraints.subject(key), value));
    product *= degree;
  };
  if (constraints.data) {
    note("data", *constraints.data, *constraints.data);
  }
  if (constraints.replica_batches && !constraints.data) {
    note("replica_batches", *constraints.replica_batches, std::ssize(*constraints.replica_batches));
  }
  if (constraints.tensor) {
    note("tensor", *constraints.tensor, *constraints.tensor);
  }
  if (constraints.pipeline) {
    note("pipeline", *constraints.pipeline, *constraints.pipeline);
  }
  if (constraints.stage_blocks && !constraints.pipeline) {
    note("stage_blocks", *constraints.stage_blocks, std::ssize(*constraints.stage_blocks));
  }
  const bool all_pinned = pinned.size() == 3;
  const std::string rule =
      all_pinned || ranks % product != 0
          ? "data x tensor x pipeline must equal that"
          : fmt::format("the model's heads and {} blocks cannot be split over the rest", spec.block_count());
  return bad_input("{}, but {} has {}, and {}; start {}, or leave the degrees to the planner",
                   fmt::join(pinned, " and "), holder, counted(ranks, "rank"), rule,
                   counted(product, "rank"));
}

bool allows_degrees(const parallel::PlanConstraints& constraints, const parallel::Plan& degrees) {
  return zero_group_suits(constraints, degrees.data) &&
         constraints.data.value_or(degrees.data) == degrees.data &&
         constraints.tensor.value_or(degrees.tensor) == degrees.tensor &&
         constraints.pipeline.value_or(degrees.pipeline) == degrees.pipeline &&
         (!constraints.stage_blocks || std::ssize(*constraints.stage_blocks) == degrees.pipeline) &&
         (!constraints.replica_batches || std::ssize(*constraints.replica_batches) == degrees.data);
}

std::vector<parallel::Plan> possible_degrees(const ModelSpec& spec,
                                             const parallel::PlanConstraints& constraints, int ranks) {
  std::vector<parallel::Plan> plans;
  for (int tensor = 1, most = parallel::largest_tensor_degree(spec, ranks); tensor <= most; ++tensor) {
    for (int pipeline = 1; pipeline <= std::min(ranks / tensor, spec.block_count()); ++pipeline) {
      const parallel::Plan plan{.data = ranks / tensor / pipeline,
                                .tensor = tensor,
                                .pipeline = pipeline,
                                .sample_group = spec.sample_group};
      if (plan.ranks() == ranks && allows_degrees(constraints, plan)) {
        plans.push_back(plan);
      }
    }
  }
  return plans;
}

}  // namespace braid::planner
