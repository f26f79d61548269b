#include "cli/plan/measured_runs.h"

#include <fmt/ranges.h>

#include <numeric>

#include "cli/plan/models.h"
#include "cli/plan/table.h"
#include "models/families.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

constexpr int adam_moments = 2;

// The planner cannot model a run that uses a feature which Braid lacks.
std::optional<std::string> unsupported_reason(const Row& row) {
  if (lower_case(row.text("precision")).ends_with("fp8")) {
    return "Braid has no fp8";
  }
  return std::nullopt;
}

void read_pipeline_schedule(const Row& row, parallel::Plan& plan) {
  const bool has_virtual_stages = row.has("virtual_stages");
  if (has_virtual_stages) {
    plan.virtual_stages = static_cast<int>(row.integer("virtual_stages", 1, 64));
  }
  if (row.has("schedule")) {
    const auto* name = std::ranges::find(parallel::schedule_names, lower_case(row.text("schedule")));
    if (name == parallel::schedule_names.end()) {
      throw row.reject("schedule", "it must be 1f1b, interleaved or zero-bubble");
    }
    plan.schedule = static_cast<parallel::Schedule>(name - parallel::schedule_names.begin());
  }
  if (plan.schedule == parallel::Schedule::interleaved && !has_virtual_stages) {
    plan.virtual_stages = 2;
  }
  if (plan.virtual_stages == 1) {
    return;
  }
  if (plan.schedule == parallel::Schedule::zero_bubble) {
    throw row.reject("virtual_stages", "zero-bubble has none");
  }
  plan.schedule = parallel::Schedule::interleaved;
}

Precision precision_of(const Row& row) {
  const std::string name = lower_case(row.text("precision"));
  if (name == "16bit") {
    return Precision::fp16;
  }
  for (const Precision precision : all_precisions) {
    if (name == name_of(precision) || name == fmt::format("amp_{}", name_of(precision))) {
      return precision;
    }
  }
  throw row.reject("precision", "it must be 16bit, bf16, fp16, fp32 or fp64");
}

// "A100" stands for the cluster's first A100-40 or A100-80.
int group_of(const Row& row, const std::string& name, const planner::Cluster& cluster) {
  const planner::DeviceDataSheet* known = planner::find_device(name);
  std::vector<std::string> names;
  names.reserve(cluster.groups.size());
  for (const planner::NodeGroup& group : cluster.groups) {
    names.push_back(group.device.name);
  }
  auto found = std::ranges::find(names, plain_name(known != nullptr ? known->name : name), plain_name);
  if (found == names.end()) {
    found = std::ranges::find(names, plain_name(name), [](const std::string& full) {
      return plain_name(split_at(full, "-").front());
    });
  }
  if (found == names.end()) {
    throw row.reject("gpu",
                     fmt::format("the cluster has only {}; add [[nodes]] for it", fmt::join(names, ", ")));
  }
  return static_cast<int>(found - names.begin());
}

models::ModelConfig model_of(const Row& row) {
  models::ModelConfig model{.family = row.has("family") ? lower_case(row.text("family")) : "gpt2",
                            .layers = row.integer("layers", 1, 1024),
                            .hidden = row.integer("hidden", 1, 1 << 17),
                            .heads = row.integer("heads", 1, 1 << 17),
                            .vocab = row.integer("vocab", 1, 1 << 24),
                            .sequence = row.integer("seq_len", 1, 1 << 21)};
  model.kv_heads = row.has("kv_heads") ? row.integer("kv_heads", 1, model.heads) : model.heads;
  if (row.has("mlp")) {
    model.mlp = row.integer("mlp", 1, 1 << 24);
  }
  std::vector<std::string> families = models::family_names();
  std::erase_if(families,
                [](const std::string& name) { return !models::family_named(name).is_transformer(); });
  if (std::ranges::count(families, model.family) == 0) {
    throw row.reject("family", fmt::format("it must be {}", fmt::join(families, " or ")));
  }
  if (model.hidden % model.heads != 0) {
    throw row.reject("heads", "it must divide hidden");
  }
  if (model.heads % model.kv_heads != 0) {
    throw row.reject("kv_heads", "it must divide heads");
  }
  return model;
}

parallel::Plan plan_of(const Row& row, const ModelSpec& spec) {
  const auto integer = [&](const char* column, int least, int most) {
    return static_cast<int>(row.integer(column, least, most));
  };
  const std::string recompute = lower_case(row.text("recompute"));
  parallel::Plan plan{
      .data = integer("dp", 1, 1 << 16),
      .tensor = integer("tp", 1, 1 << 10),
      .pipeline = integer("pp", 1, spec.block_count()),
      .zero = row.has("zero")         ? integer("zero", 0, 3)
              : row.has("zero_stage") ? integer("zero_stage", 0, 3)
                                      : 0,
      .micro_batch = row.integer("micro_batch", 1, 1 << 24),
      .recompute = recompute == "full"                               ? 1
                   : recompute == "none" || recompute == "selective" ? 0
                                                                     : row.number("recompute").value_or(-1),
      .sequence_parallel = row.has("sequence_parallel") && row.integer("sequence_parallel", 0, 1) == 1,
      .selective_recompute = recompute == "selective"};
  read_pipeline_schedule(row, plan);
  if (plan.recompute < 0 || plan.recompute > 1) {
    throw row.reject("recompute", "it must be full, selective, none, or a fraction");
  }
  if (const auto obstacle = parallel::tensor_obstacle(spec, plan.tensor)) {
    throw row.reject("tp", *obstacle);
  }
  const int64_t ranks = int64_t{plan.data} * plan.tensor * plan.pipeline;
  if (row.integer("num_gpus", 1, 1 << 16) != ranks) {
    throw row.reject("num_gpus", fmt::format("dp x tp x pp is {}", ranks));
  }
  plan.stage_blocks = parallel::even_stage_blocks(spec, plan.pipeline);
  if (!row.has("stage_blocks")) {
    return plan;
  }
  plan.stage_blocks.clear();
  for (const std::string& count : split_at(row.text("stage_blocks"), ";")) {
    plan.stage_blocks.push_back(
        static_cast<int>(std::clamp<int64_t>(parse_integer(count).value_or(0), 0, parallel::rank_limit)));
  }
  if (std::ssize(plan.stage_blocks) != plan.pipeline || std::ranges::count(plan.stage_blocks, 0) > 0 ||
      std::accumulate(plan.stage_blocks.begin(), plan.stage_blocks.end(), 0) != spec.block_count()) {
    throw row.reject("stage_blocks", fmt::format("it must be {} with ; between, that add up to {}",
                                                 counted(plan.pipeline, "number"), spec.block_count()));
  }
  return plan;
}

planner::MeasuredRun run_of(const Row& row, const planner::Cluster& cluster) {
  planner::MeasuredRun run{.spec = spec_for(model_of(row), precision_of(row), Hardware::gpu),
                           .devices = static_cast<int>(row.integer("gpus_per_node", 1, 1024)),
                           .seconds = row.number("iter_time_s").value_or(0),
                           .origin = row.origin};
  if (run.seconds <= 0) {
    throw row.reject("iter_time_s", "it must be a number of seconds above 0");
  }
  run.workload =
      std::make_shared<planner::Workload>(*run.spec, row.integer("global_batch", 1, 1 << 24), adam_moments);
  run.plan = plan_of(row, *run.spec);
  const int64_t nodes = ceil_div(run.plan.ranks(), run.devices);
  for (const std::string& name : split_at(row.text("gpu"), ";|")) {
    run.nodes.push_back(group_of(row, name, cluster));
  }
  if (run.nodes.size() == 1) {
    run.nodes.resize(nodes, run.nodes.front());
  }
  if (std::ssize(run.nodes) != nodes) {
    throw row.reject("gpu",
                     fmt::format("the run has {}; name one device, or one for each", counted(nodes, "node")));
  }
  if (nodes > 1 && !cluster.groups[run.nodes.front()].network) {
    throw row.reject("num_gpus", "the cluster file gives no network between nodes; add it");
  }
  return run;
}

}  // namespace

std::vector<planner::MeasuredRun> read_runs(const std::filesystem::path& file,
                                            const planner::Cluster& cluster) {
  std::vector<planner::MeasuredRun> runs;
  for (const Row& row : read_csv(file, {"iter_time_s", "num_gpus", "global_batch"})) {
    if (const auto reason = unsupported_reason(row)) {
      print(fmt::format("Note: {} is left out, as {}.\n", row.origin, *reason));
    } else {
      runs.push_back(run_of(row, cluster));
    }
  }
  if (runs.empty()) {
    throw bad_input("{} has no runs to use; give a line of column names, and a line for each run",
                    file.string());
  }
  return runs;
}

}  // namespace braid::cli
