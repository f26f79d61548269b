#include "planner/search/constraints.h"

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

void check_recompute(const ModelSpec& spec, const Pins& pins) {
  if (!pins.stage_recompute) return;
  const std::vector<int>& counts = *pins.stage_recompute;
  const std::string found = fmt::format("{} is {}", pins.subject("stage_recompute"), counts);
  if (!pins.stage_blocks || pins.stage_blocks->size() != counts.size()) {
    throw bad_input("{}, but it goes with stage_blocks; give both, with one number for each stage", found);
  }
  const Plan cut{.stage_blocks = *pins.stage_blocks};
  for (int stage = 0; stage < std::ssize(counts); ++stage) {
    const int64_t layers = layers_among(cut.blocks_of(stage), spec.block_count()).size();
    if (counts[stage] > layers) {
      throw bad_input("{}, but stage {} has {}", found, stage, counted(layers, "layer"));
    }
  }
  const int total = std::accumulate(counts.begin(), counts.end(), 0);
  if (pins.recompute && recomputed_count({1, spec.block_count() - 1}, *pins.recompute) != total) {
    throw bad_input("{}, which is {} of {}, but {} is {}; remove one of the two", found, total,
                    counted(spec.block_count() - 2, "layer"), pins.subject("recompute"), *pins.recompute);
  }
}

void check_shares(int64_t batch, const Pins& pins) {
  if (!pins.replica_batches) return;
  const std::vector<int64_t>& shares = *pins.replica_batches;
  const std::string found = fmt::format("{} is {}", pins.subject("replica_batches"), shares);
  if (std::accumulate(shares.begin(), shares.end(), int64_t{0}) != batch) {
    throw bad_input("{}, but train.batch is {}; make them add up to that", found, batch);
  }
  if (pins.data && *pins.data != std::ssize(shares)) {
    throw bad_input("{}, but the plan has {}; give one number for each", found,
                    counted(*pins.data, "replica"));
  }
}

bool zero_group_suits(const Pins& pins, int replicas) {
  const int group = pins.zero == 0 ? 0 : pins.zero_group.value_or(0);
  return group == 0 || group >= replicas || replicas % group == 0;
}

void check_zero_group(const Pins& pins) {
  if (!pins.data || zero_group_suits(pins, *pins.data)) return;
  throw bad_input("{} is {}, but the plan has {}; give a number that divides them, or 0 for all",
                  pins.subject("zero_group"), pins.zero_group.value_or(0), counted(*pins.data, "replica"));
}

void check_groups(int64_t group, int64_t batch, const Pins& pins) {
  const std::string rule =
      fmt::format("the model normalises over groups of {} samples (model.norm_group)", group);
  if (pins.micro_batch && *pins.micro_batch < std::min(group, batch)) {
    throw bad_input("{} is {}, but {}; raise the one, or lower the other", pins.subject("micro_batch"),
                    *pins.micro_batch, rule);
  }
  if (!pins.replica_batches) return;
  Plan shared{.replica_batches = *pins.replica_batches, .sample_group = group};
  shared.keep_groups_whole();
  if (shared.replica_batches == *pins.replica_batches) return;
  throw bad_input("{} is {}, but {}; give whole groups, such as {}", pins.subject("replica_batches"),
                  *pins.replica_batches, rule, shared.replica_batches);
}

}  // namespace

void check_pins(const ModelSpec& spec, int64_t batch, const Pins& pins) {
  check_against_model(spec, pins);
  check_recompute(spec, pins);
  check_shares(batch, pins);
  check_zero_group(pins);
  check_groups(spec.sample_group, batch, pins);
}

Error no_degrees(const ModelSpec& spec, const Pins& pins, int ranks, const std::string& holder) {
  Pins ungrouped = pins;
  ungrouped.zero_group.reset();
  if (const std::vector<Plan> plans = possible_degrees(spec, ungrouped, ranks); !plans.empty()) {
    return bad_input("{} is {}, but a plan for {} has {}; give a number that divides them, or 0 for all",
                     pins.subject("zero_group"), pins.zero_group.value_or(0), counted(ranks, "rank"),
                     counted(plans.front().data, "replica"));
  }
  std::vector<std::string> pinned;
  int64_t product = 1;
  const auto note = [&](const char* key, const auto& value, int64_t degree) {
    pinned.push_back(fmt::format("{} is {}", pins.subject(key), value));
    product *= degree;
  };
  if (pins.data) note("data", *pins.data, *pins.data);
  if (pins.replica_batches && !pins.data) {
    note("replica_batches", *pins.replica_batches, std::ssize(*pins.replica_batches));
  }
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
  return bad_input("{}, but {} has {}, and {}; start {}, or leave the degrees to the planner",
                   fmt::join(pinned, " and "), holder, counted(ranks, "rank"), rule,
                   counted(product, "rank"));
}

Pins Pins::exactly(const Plan& plan) {
  const auto unless_empty = [](const auto& list) {
    return list.empty() ? std::nullopt : std::optional(list);
  };
  return {plan.data,
          plan.tensor,
          plan.pipeline,
          plan.zero,
          plan.micro_batch,
          plan.recompute,
          plan.stage_blocks,
          unless_empty(plan.stage_recompute),
          unless_empty(plan.replica_batches),
          plan.packing,
          unless_empty(plan.rank_order),
          {},
          plan.offload,
          plan.schedule,
          plan.schedule == Schedule::interleaved ? std::optional(plan.virtual_stages) : std::nullopt,
          plan.zero_group,
          plan.sequence_parallel,
          plan.selective_recompute,
          {}};
}

Pins Pins::over(const Pins& earlier) const {
  Pins merged = *this;
  const auto inherit = [&](auto... keys) {
    ((merged.*keys = merged.*keys ? merged.*keys : earlier.*keys), ...);
  };
  inherit(&Pins::zero, &Pins::micro_batch, &Pins::memory_limit, &Pins::offload, &Pins::schedule);
  if (merged.schedule == Schedule::interleaved) inherit(&Pins::virtual_stages);
  if (!stage_recompute) inherit(&Pins::recompute);
  if (!data && !tensor && !pipeline && !stage_blocks) {
    inherit(&Pins::data, &Pins::tensor, &Pins::pipeline, &Pins::stage_blocks, &Pins::replica_batches,
            &Pins::packing, &Pins::rank_order, &Pins::zero_group, &Pins::sequence_parallel,
            &Pins::selective_recompute);
    if (!recompute) inherit(&Pins::stage_recompute);
  }
  merged.subjects.insert(earlier.subjects.begin(), earlier.subjects.end());
  return merged;
}

std::string Pins::subject(const std::string& key) const {
  const auto found = subjects.find(key);
  return found != subjects.end() ? found->second : "parallel." + key;
}

bool Pins::constrains() const {
  return data || tensor || pipeline || zero || micro_batch || recompute || stage_blocks || replica_batches ||
         packing || rank_order || schedule || zero_group || sequence_parallel || selective_recompute;
}

bool Pins::allows(const Plan& degrees) const {
  return zero_group_suits(*this, degrees.data) && data.value_or(degrees.data) == degrees.data &&
         tensor.value_or(degrees.tensor) == degrees.tensor &&
         pipeline.value_or(degrees.pipeline) == degrees.pipeline &&
         (!stage_blocks || std::ssize(*stage_blocks) == degrees.pipeline) &&
         (!replica_batches || std::ssize(*replica_batches) == degrees.data);
}

void Pins::set_options(Plan& plan) const {
  plan.offload = offload.value_or(false);
  plan.schedule = schedule.value_or(Schedule::one_f_one_b);
  plan.virtual_stages = plan.schedule == Schedule::interleaved ? virtual_stages.value_or(2) : 1;
  plan.zero_group = zero_group.value_or(0);
  plan.sequence_parallel = sequence_parallel.value_or(false);
  plan.selective_recompute = selective_recompute.value_or(false);
}

void Pins::set_recompute(Plan& plan, const std::vector<int>& counts) const {
  if (!recompute) return plan.recompute_by_stage(counts);
  plan.recompute = *recompute;
  plan.stage_recompute = stage_recompute.value_or(std::vector<int>());
}

int largest_tensor_degree(const ModelSpec& spec, int most) {
  for (const ParameterSpec& parameter : spec.parameters) {
    if (const auto& split = parameter.split) {
      most = static_cast<int>(std::min<int64_t>(most, parameter.shape[split->axis] / split->granule));
    }
  }
  return most;
}

std::vector<Plan> possible_degrees(const ModelSpec& spec, const Pins& pins, int ranks) {
  std::vector<Plan> plans;
  for (int tensor = 1, most = largest_tensor_degree(spec, ranks); tensor <= most; ++tensor) {
    for (int pipeline = 1; pipeline <= std::min(ranks / tensor, spec.block_count()); ++pipeline) {
      const Plan plan{.data = ranks / tensor / pipeline,
                      .tensor = tensor,
                      .pipeline = pipeline,
                      .sample_group = spec.sample_group};
      if (plan.ranks() == ranks && pins.allows(plan)) plans.push_back(plan);
    }
  }
  return plans;
}

}  // namespace braid
