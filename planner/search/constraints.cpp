#include "planner/search/constraints.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <ranges>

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

void check_context_and_expert(const ModelSpec& spec, const parallel::PlanConstraints& constraints) {
  if (constraints.context > 1 && spec.context_heads == 0) {
    throw bad_input(
        "{} is {}, but only the built-in decoders, such as llama, can divide a sequence; remove it",
        constraints.subject("context"), constraints.context.value_or(0));
  }
  const int expert = constraints.expert.value_or(1);
  if (expert > 1 && spec.expert_layers.empty()) {
    throw bad_input("{} is {}, but the model has no mixture of experts that ranks can divide; remove it",
                    constraints.subject("expert"), expert);
  }
  if (const int64_t replicas = int64_t{constraints.data.value_or(expert)} * constraints.context.value_or(1);
      expert > replicas) {
    throw bad_input("{} is {}, but the plan has {} (data x context); lower it, or raise one of those",
                    constraints.subject("expert"), expert, counted(replicas, "replica"));
  }
}

void check_stage_tensor(const ModelSpec& spec, const parallel::PlanConstraints& constraints) {
  if (!constraints.stage_tensor) {
    return;
  }
  const std::vector<int>& degrees = *constraints.stage_tensor;
  const std::string found = fmt::format("{} is {}", constraints.subject("stage_tensor"), degrees);
  if (degrees.empty() || std::ssize(degrees) > spec.block_count()) {
    throw bad_input("{}, but it needs one number for each stage, and the model has {} blocks", found,
                    spec.block_count());
  }
  if (const auto obstacle = parallel::tensor_obstacle(spec, std::ranges::max(degrees))) {
    throw bad_input("{}, but {}", found, *obstacle);
  }
  if (constraints.tensor && *constraints.tensor != std::ranges::max(degrees)) {
    throw bad_input("{}, but {} is {}, which is not the largest of them; remove one of the two", found,
                    constraints.subject("tensor"), *constraints.tensor);
  }
  const int64_t stages = constraints.stage_blocks ? std::ssize(*constraints.stage_blocks)
                                                  : constraints.pipeline.value_or(std::ssize(degrees));
  if (stages != std::ssize(degrees)) {
    throw bad_input("{}, but {} gives the pipeline {}; give one number for each", found,
                    constraints.subject(constraints.stage_blocks ? "stage_blocks" : "pipeline"),
                    counted(stages, "stage"));
  }
}

// Appends each list that continues `degrees` with numbers up to `most` which add up to `ranks`.
void add_compositions(std::vector<std::vector<int>>& all, std::vector<int>& degrees, int ranks, int most) {
  if (ranks == 0) {
    all.push_back(degrees);
  }
  for (int degree = std::min(ranks, most); degree > 0; --degree) {
    degrees.push_back(degree);
    add_compositions(all, degrees, ranks - degree, most);
    degrees.pop_back();
  }
}

// The stages' tensor degrees to try for a replica of this many ranks, out of the job's `all_ranks`.
std::vector<std::vector<int>> stage_degrees(const ModelSpec& spec,
                                            const parallel::PlanConstraints& constraints, int ranks,
                                            int all_ranks) {
  if (constraints.stage_tensor) {
    return {*constraints.stage_tensor};
  }
  std::vector<std::vector<int>> all;
  if (all_ranks <= most_ranks_for_any_stage_degrees) {
    std::vector<int> degrees;
    add_compositions(all, degrees, ranks, parallel::largest_tensor_degree(spec, ranks));
  }
  return all;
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

bool zero_group_suits(const parallel::PlanConstraints& constraints, int64_t replicas) {
  const int group = constraints.zero == 0 ? 0 : constraints.zero_group.value_or(0);
  return group == 0 || group >= replicas || replicas % group == 0;
}

void check_zero_group(const parallel::PlanConstraints& constraints) {
  const int64_t replicas = int64_t{constraints.data.value_or(0)} * constraints.context.value_or(1);
  if (!constraints.data || zero_group_suits(constraints, replicas)) {
    return;
  }
  throw bad_input("{} is {}, but the plan has {}; give a number that divides them, or 0 for all",
                  constraints.subject("zero_group"), constraints.zero_group.value_or(0),
                  counted(replicas, "replica"));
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
  check_context_and_expert(spec, constraints);
  check_stage_tensor(spec, constraints);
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
                     counted(ranks, "rank"), counted(plans.front().replicas(), "replica"));
  }
  ungrouped.expert.reset();
  if (const std::vector<parallel::Plan> plans = possible_degrees(spec, ungrouped, ranks); !plans.empty()) {
    const int most = std::ranges::max(plans, {}, &parallel::Plan::replicas).replicas();
    return bad_input(
        "{} is {}, but with its other degrees a plan for {} has at most {} (data x context); lower it, or "
        "start more ranks",
        constraints.subject("expert"), constraints.expert.value_or(0), counted(ranks, "rank"),
        counted(most, "replica"));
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
  const bool has_context = constraints.context > 1;
  if (has_context) {
    note("context", constraints.context.value_or(1), constraints.context.value_or(1));
  }
  if (const auto& degrees = constraints.stage_tensor) {
    note("stage_tensor", *degrees, std::accumulate(degrees->begin(), degrees->end(), int64_t{0}));
  } else {
    if (constraints.tensor) {
      note("tensor", *constraints.tensor, *constraints.tensor);
    }
    if (constraints.pipeline) {
      note("pipeline", *constraints.pipeline, *constraints.pipeline);
    }
    if (constraints.stage_blocks && !constraints.pipeline) {
      note("stage_blocks", *constraints.stage_blocks, std::ssize(*constraints.stage_blocks));
    }
  }
  std::string rule =
      fmt::format("the model's heads and {} blocks cannot be split over the rest", spec.block_count());
  const std::string replicas = has_context ? "data x context" : "data";
  if (constraints.stage_tensor) {
    rule = replicas + " x the sum of stage_tensor must equal that";
  } else if (pinned.size() == (has_context ? 4 : 3) || ranks % product != 0) {
    rule = replicas + " x tensor x pipeline must equal that";
  }
  return bad_input("{}, but {} has {}, and {}; start {}, or leave the degrees to the planner",
                   fmt::join(pinned, " and "), holder, counted(ranks, "rank"), rule,
                   counted(product, "rank"));
}

bool allows_degrees(const parallel::PlanConstraints& constraints, const parallel::Plan& degrees) {
  if (const auto& pinned = constraints.stage_tensor) {
    if (!std::ranges::equal(*pinned, std::views::iota(0, degrees.pipeline), {}, {},
                            [&](int stage) { return degrees.tensor_of(stage); })) {
      return false;
    }
  } else if (constraints.tensor && !degrees.stage_tensor.empty()) {
    return false;
  }
  return zero_group_suits(constraints, degrees.replicas()) &&
         constraints.context.value_or(1) == degrees.context &&
         constraints.expert.value_or(1) <= degrees.replicas() &&
         constraints.data.value_or(degrees.data) == degrees.data &&
         constraints.tensor.value_or(degrees.tensor) == degrees.tensor &&
         constraints.pipeline.value_or(degrees.pipeline) == degrees.pipeline &&
         (!constraints.stage_blocks || std::ssize(*constraints.stage_blocks) == degrees.pipeline) &&
         (!constraints.replica_batches || std::ssize(*constraints.replica_batches) == degrees.data);
}

std::vector<parallel::Plan> possible_degrees(const ModelSpec& spec,
                                             const parallel::PlanConstraints& constraints, int ranks) {
  const int context = constraints.context.value_or(1);
  std::vector<parallel::Plan> plans;
  for (int tensor = 1, most = parallel::largest_tensor_degree(spec, ranks); tensor <= most; ++tensor) {
    for (int pipeline = 1; pipeline <= std::min(ranks / tensor, spec.block_count()); ++pipeline) {
      const parallel::Plan plan{.data = ranks / tensor / pipeline / context,
                                .tensor = tensor,
                                .pipeline = pipeline,
                                .sample_group = spec.sample_group,
                                .context = context};
      if (plan.ranks() == ranks && allows_degrees(constraints, plan)) {
        plans.push_back(plan);
      }
    }
  }
  for (int data = 1; data <= ranks / context; ++data) {
    if (ranks % (data * context) != 0) {
      continue;
    }
    for (std::vector<int>& degrees : stage_degrees(spec, constraints, ranks / data / context, ranks)) {
      parallel::Plan plan{.data = data, .sample_group = spec.sample_group, .context = context};
      plan.set_stage_tensor(std::move(degrees));
      if (!plan.stage_tensor.empty() && plan.ranks() == ranks && plan.pipeline <= spec.block_count() &&
          allows_degrees(constraints, plan)) {
        plans.push_back(std::move(plan));
      }
    }
  }
  return plans;
}

}  // namespace braid::planner
