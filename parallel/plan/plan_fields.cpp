#include "parallel/plan/plan_fields.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::parallel {
namespace {

template <class Value>
FieldMembers<Value> members_of(std::optional<Value> PlanConstraints::* constraint, Value Plan::* value) {
  return {constraint, value};
}

template <class... Arguments>
std::string format_if(bool is_shown, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  return is_shown ? fmt::format(format, std::forward<Arguments>(arguments)...) : "";
}

// "3+3", or for long runs "4x16+2x8".
template <class Number>
std::string as_sum(const std::vector<Number>& numbers) {
  constexpr int longest_spelled_out = 3;
  std::vector<std::string> terms;
  for (auto first = numbers.begin(); first != numbers.end();) {
    const auto run =
        std::find_if(first, numbers.end(), [&](Number number) { return number != *first; }) - first;
    terms.push_back(run > longest_spelled_out ? fmt::format("{}x{}", run, *first) : fmt::to_string(*first));
    first += run > longest_spelled_out ? run : 1;
  }
  return fmt::to_string(fmt::join(terms, "+"));
}

}  // namespace

const std::vector<PlanField>& plan_fields() {
  static const std::vector<PlanField> fields = {
      {.name = "data",
       .members = members_of(&PlanConstraints::data, &Plan::data),
       .least = 1,
       .most = rank_limit,
       .on_switch = OnSwitch::is_degree,
       .is_always_written = true,
       .summary = {10, [](const Plan& plan) { return fmt::format("data {}", plan.data); }},
       .help = "The number of data-parallel replicas, which share the batch."},
      {.name = "tensor",
       .members = members_of(&PlanConstraints::tensor, &Plan::tensor),
       .least = 1,
       .most = rank_limit,
       .on_switch = OnSwitch::is_degree,
       .is_always_written = true,
       .summary = {30,
                   [](const Plan& plan) {
                     return " x tensor " + (plan.stage_tensor.empty() ? std::to_string(plan.tensor)
                                                                      : as_sum(plan.stage_tensor));
                   }},
       .help = "The number of tensor-parallel ranks, which share each layer."},
      {.name = "pipeline",
       .members = members_of(&PlanConstraints::pipeline, &Plan::pipeline),
       .least = 1,
       .most = rank_limit,
       .on_switch = OnSwitch::is_degree,
       .is_always_written = true,
       .summary = {40, [](const Plan& plan) { return fmt::format(" x pipeline {}", plan.pipeline); }},
       .help = "The number of pipeline stages, which share the blocks."},
      {.name = "context",
       .members = members_of(&PlanConstraints::context, &Plan::context),
       .least = 1,
       .most = rank_limit,
       .on_switch = OnSwitch::is_degree,
       .summary = {25,
                   [](const Plan& plan) {
                     return format_if(plan.context > 1, " x context {}", plan.context);
                   }},
       .help = "The number of context-parallel ranks, which share each sequence."},
      {.name = "expert",
       .members = members_of(&PlanConstraints::expert, &Plan::expert),
       .least = 1,
       .most = rank_limit,
       .on_switch = OnSwitch::inherited_with_degrees,
       .summary = {75,
                   [](const Plan& plan) { return format_if(plan.expert > 1, ", expert {}", plan.expert); }},
       .help = "The number of replicas that share one copy of the experts, at most data x context."},
      {.name = "zero",
       .members = members_of(&PlanConstraints::zero, &Plan::zero),
       .most = highest_zero_stage,
       .is_always_written = true,
       .summary = {90,
                   [](const Plan& plan) { return format_if(plan.replicas() > 1, ", ZeRO-{}", plan.zero); }},
       .help = "The ZeRO stage: 1 shards the optimizer's state, 2 also gradients, and 3 also weights."},
      {.name = "micro_batch",
       .members = members_of(&PlanConstraints::micro_batch, &Plan::micro_batch),
       .least = 1,
       .is_always_written = true,
       .summary = {110, [](const Plan& plan) { return fmt::format(", micro-batch {}", plan.micro_batch); }},
       .help = "The most samples that a rank runs at once. A larger share uses gradient accumulation."},
      {.name = "recompute",
       .members = members_of(&PlanConstraints::recompute, &Plan::recompute),
       .most = 1,
       .is_always_written = true,
       .summary = {120,
                   [](const Plan& plan) {
                     return format_if(plan.recompute > 0, ", recompute {:.0f}%", 100 * plan.recompute);
                   }},
       .help = "The fraction of layers that use activation checkpointing."},
      {.name = "schedule",
       .members = members_of(&PlanConstraints::schedule, &Plan::schedule),
       .is_always_written = true,
       .is_option = true,
       .summary = {70,
                   [](const Plan& plan) {
                     return format_if(plan.pipeline > 1 && plan.schedule == Schedule::zero_bubble,
                                      ", zero-bubble");
                   }},
       .help = "The pipeline schedule."},
      {.name = "stage_blocks",
       .members = members_of(&PlanConstraints::stage_blocks, &Plan::stage_blocks),
       .least = 1,
       .on_switch = OnSwitch::is_degree,
       .is_always_written = true,
       .summary = {50,
                   [](const Plan& plan) {
                     return format_if(plan.pipeline > 1, " (blocks {})", as_sum(plan.stage_blocks));
                   }},
       .help = "The number of blocks on each stage, such as [4, 3, 1]."},
      {.name = "stage_tensor",
       .members = members_of(&PlanConstraints::stage_tensor, &Plan::stage_tensor),
       .least = 1,
       .on_switch = OnSwitch::is_degree,
       .help = "The number of tensor-parallel ranks on each stage, such as [2, 1]."},
      {.name = "stage_recompute",
       .members = members_of(&PlanConstraints::stage_recompute, &Plan::stage_recompute),
       .on_switch = OnSwitch::inherited_with_degrees,
       .summary = {130,
                   [](const Plan& plan) {
                     return format_if(!plan.stage_recompute.empty(), " (layers {})",
                                      as_sum(plan.stage_recompute));
                   }},
       .help = "The number of layers on each stage that use activation checkpointing."},
      {.name = "replica_batches",
       .members = members_of(&PlanConstraints::replica_batches, &Plan::replica_batches),
       .on_switch = OnSwitch::inherited_with_degrees,
       .summary = {20,
                   [](const Plan& plan) {
                     return format_if(!plan.replica_batches.empty(), " (samples {})",
                                      as_sum(plan.replica_batches));
                   }},
       .help = "Each data-parallel replica's samples of the batch, such as [11, 5]."},
      {.name = "placement",
       .members = members_of(&PlanConstraints::placement, &Plan::placement),
       .on_switch = OnSwitch::inherited_with_degrees,
       .summary = {160,
                   [](const Plan& plan) {
                     return format_if(plan.placement == RankPlacement::pipeline_first,
                                      ", stages side by side");
                   }},
       .help = "The order of the parallel axes over the ranks, innermost first."},
      {.name = "ranks",
       .members = members_of(&PlanConstraints::rank_order, &Plan::rank_order),
       .on_switch = OnSwitch::inherited_with_degrees,
       .summary = {170,
                   [](const Plan& plan) {
                     return format_if(!plan.rank_order.empty(), ", on ranks {}",
                                      format_ranks(plan.rank_order));
                   }},
       .help = "The ranks to use, in order, such as \"4-7,0-3\". Any others are idle."},
      {.name = "offload",
       .members = members_of(&PlanConstraints::offload, &Plan::offload),
       .is_option = true,
       .divides_work = false,
       .summary = {150, [](const Plan& plan) { return format_if(plan.offload, ", optimizer offloaded"); }},
       .help = "Whether the optimizer's moments are kept in host memory."},
      {.name = "virtual_stages",
       .members = members_of(&PlanConstraints::virtual_stages, &Plan::virtual_stages),
       .least = 2,
       .most = 64,
       .is_option = true,
       .summary = {60,
                   [](const Plan& plan) {
                     return format_if(plan.rounds() > 1, ", interleaved x{}", plan.rounds());
                   }},
       .help = "The number of model chunks on each stage. It implies the interleaved schedule."},
      {.name = "zero_group",
       .members = members_of(&PlanConstraints::zero_group, &Plan::zero_group),
       .most = rank_limit,
       .on_switch = OnSwitch::inherited_with_degrees,
       .is_option = true,
       .summary = {100,
                   [](const Plan& plan) {
                     return format_if(plan.replicate_degree() > 1, " in groups of {}", plan.shard_degree());
                   }},
       .help = "The number of replicas that share one copy of what ZeRO shards, or 0 for all."},
      {.name = "sequence_parallel",
       .members = members_of(&PlanConstraints::sequence_parallel, &Plan::sequence_parallel),
       .on_switch = OnSwitch::inherited_with_degrees,
       .is_option = true,
       .summary = {80,
                   [](const Plan& plan) {
                     return format_if(plan.activation_memory().sequence_parallel, ", sequence parallel");
                   }},
       .help = "Megatron-style sequence parallelism: tensor ranks split the sequence in norms and dropout."},
      {.name = "selective_recompute",
       .members = members_of(&PlanConstraints::selective_recompute, &Plan::selective_recompute),
       .on_switch = OnSwitch::inherited_with_degrees,
       .is_option = true,
       .summary = {140,
                   [](const Plan& plan) {
                     return format_if(plan.selective_recompute, ", selective recompute");
                   }},
       .help = "Whether norms and activation functions run again in backward, to save memory."},
      {.name = "memory_limit",
       .members = members_of<int64_t>(&PlanConstraints::memory_limit, nullptr),
       .is_byte_size = true,
       .divides_work = false,
       .help = "The most memory that each rank's whole process may use, such as \"2GiB\"."},
  };
  return fields;
}

std::string to_string(const Plan& plan) {
  std::multimap<int, std::string> parts;
  for (const PlanField& field : plan_fields()) {
    if (field.summary.text != nullptr) {
      parts.emplace(field.summary.position, field.summary.text(plan));
    }
  }
  std::string text;
  for (const auto& [position, part] : parts) {
    text += part;
  }
  return text;
}

PlanConstraints PlanConstraints::exactly(const Plan& plan) {
  PlanConstraints constraints;
  for_each_plan_field([&]<class Value>(const PlanField& /*field*/, const FieldMembers<Value>& members) {
    if (members.value == nullptr) {
      return;
    }
    // An empty list stands for the default, and cannot be pinned.
    if constexpr (std::ranges::range<Value>) {
      if ((plan.*members.value).empty()) {
        return;
      }
    }
    constraints.*members.constraint = plan.*members.value;
  });
  if (plan.schedule != Schedule::interleaved) {
    constraints.virtual_stages.reset();
  }
  return constraints;
}

PlanConstraints PlanConstraints::over(const PlanConstraints& earlier) const {
  bool names_degree = false;
  for_each_plan_field([&](const PlanField& field, const auto& members) {
    names_degree |= field.on_switch == OnSwitch::is_degree && (this->*members.constraint).has_value();
  });
  PlanConstraints merged = *this;
  for_each_plan_field([&](const PlanField& field, const auto& members) {
    if (!(merged.*members.constraint) && (field.on_switch == OnSwitch::inherited || !names_degree)) {
      merged.*members.constraint = earlier.*members.constraint;
    }
  });
  // Nothing is inherited that would contradict a new value.
  if (merged.schedule != Schedule::interleaved) {
    merged.virtual_stages = virtual_stages;
  }
  if (recompute || stage_recompute) {
    merged.recompute = recompute;
    merged.stage_recompute = stage_recompute;
  }
  merged.subjects.insert(earlier.subjects.begin(), earlier.subjects.end());
  return merged;
}

std::string PlanConstraints::subject(const std::string& key) const {
  const auto found = subjects.find(key);
  return found != subjects.end() ? found->second : "parallel." + key;
}

bool PlanConstraints::constrains() const {
  bool is_pinned = false;
  for_each_plan_field([&](const PlanField& field, const auto& members) {
    is_pinned |= field.divides_work && (this->*members.constraint).has_value();
  });
  return is_pinned;
}

void PlanConstraints::set_options(Plan& plan) const {
  const Plan defaults;
  for_each_plan_field([&](const PlanField& field, const auto& members) {
    if (field.is_option) {
      plan.*members.value = (this->*members.constraint).value_or(defaults.*members.value);
    }
  });
  plan.virtual_stages =
      plan.schedule == Schedule::interleaved ? virtual_stages.value_or(default_virtual_stages) : 1;
}

void PlanConstraints::set_recompute(Plan& plan, const std::vector<int>& counts) const {
  if (!recompute) {
    plan.recompute_by_stage(counts);
    return;
  }
  plan.recompute = *recompute;
  plan.stage_recompute = stage_recompute.value_or(std::vector<int>());
}

}  // namespace braid::parallel
