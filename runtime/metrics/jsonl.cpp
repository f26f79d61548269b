#include "runtime/metrics/jsonl.h"

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <ranges>

#include "support/signals.h"

namespace braid::runtime {
namespace {

// Every other key of a `step` or an `eval` event is one of the model's named metrics.
bool is_standard_key(std::string_view key) {
  static constexpr auto keys = std::to_array<std::string_view>(
      {"event",      "time",     "run",        "step",       "epoch",   "loss",
       "grad_norm",  "lr",       "seconds",    "samples",    "tokens",  "input_tokens",
       "world",      "plan",     "peak_bytes", "loss_scale", "skipped", "allocator_retries",
       "perplexity", "accuracy", "sources",    "source",     "name"});
  return std::ranges::count(keys, key) > 0;
}

void add_named_metrics(planner::Json& record, const NamedMetrics& metrics) {
  for (const auto& [name, value] : metrics) {
    record[is_standard_key(name) ? "model_" + name : name] = value;
  }
}

ExpertLoads rounded_loads(ExpertLoads loads) {
  for (double& load : loads | std::views::join) {
    load = std::round(load * 1000) / 1000;
  }
  return loads;
}

planner::Json score_json(const Score& score, std::optional<double> perplexity) {
  planner::Json record{{"loss", score.loss}};
  if (perplexity) {
    record["perplexity"] = *perplexity;
  }
  if (score.accuracy) {
    record["accuracy"] = *score.accuracy;
  }
  add_named_metrics(record, score.metrics);
  record.update({{"samples", score.samples}, {"tokens", score.targets}});
  return record;
}

planner::Json record_of(const auto& /*event*/) { return nullptr; }

planner::Json record_of(const GenerationStarted& event) {
  return {{"event", "generation"},
          {"number", event.number},
          {"reason", event.reason},
          {"nodes", event.nodes},
          {"world", event.ranks}};
}

planner::Json record_of(const Restarted& /*event*/) { return {{"event", "restart"}}; }

planner::Json record_of(const Resumed& event) {
  return {{"event", "resume"},
          {"step", event.step},
          {"world", event.ranks},
          {"seconds", event.seconds},
          {"lost_steps", event.lost_steps},
          {"branch", event.branch}};
}

planner::Json record_of(const PlanChosen& event) {
  const planner::Decision& decision = event.decision;
  planner::Json record{{"event", decision.cause == planner::DecisionCause::trial ? "plan_trial" : "plan"},
                       {"step", event.step},
                       {"plan", planner::to_json(decision.choice.plan)},
                       {"reason", decision.reason},
                       {"predicted_seconds", decision.predicted_seconds},
                       {"predicted_peak_bytes", decision.choice.memory.total()},
                       {"switch_seconds", event.switch_seconds},
                       {"predicted_switch_bytes", decision.switch_bytes},
                       {"snapshot_bytes", decision.snapshot_fits ? decision.snapshot_bytes : 0},
                       {"planning_seconds", event.planning_seconds}};
  for (const planner::ShortlistEntry& entry : decision.shortlist) {
    record["candidates"].push_back({{"plan", planner::to_json(entry.plan)},
                                    {"predicted_seconds", entry.seconds},
                                    {"uncertainty", entry.deviation},
                                    {"predicted_peak_bytes", entry.peak_bytes},
                                    {"measured_steps", entry.measured_steps}});
  }
  return record;
}

planner::Json record_of(const PlanChecked& event) {
  return {{"event", "plan_check"},
          {"step", event.step},
          {"predicted_seconds", event.predicted_seconds},
          {"seconds", event.seconds}};
}

planner::Json record_of(const StepFinished& event) {
  const StepResult& result = event.result;
  planner::Json record{{"event", "step"},
                       {"step", result.step},
                       {"epoch", event.epoch},
                       {"loss", result.loss},
                       {"grad_norm", result.grad_norm},
                       {"lr", result.lr},
                       {"seconds", result.seconds},
                       {"samples", result.samples},
                       {"tokens", result.targets},
                       {"world", event.ranks},
                       {"plan", planner::to_json(event.plan)},
                       {"peak_bytes", result.peak_bytes}};
  if (result.input_tokens > 0) {
    record["input_tokens"] = result.input_tokens;
  }
  add_named_metrics(record, result.metrics);
  // A large model has thousands of them.
  constexpr int64_t steps_between_loads = 50;
  if (!result.expert_loads.empty() &&
      (result.step == 1 || result.step % steps_between_loads == 0 || event.is_last)) {
    record["expert_loads"] = rounded_loads(result.expert_loads);
    for (const ExpertLayerSpec& layer : event.expert_layers) {
      record["expert_layers"].push_back(layer.name);
    }
  }
  if (result.loss_scale) {
    record.update({{"loss_scale", *result.loss_scale}, {"skipped", result.skipped}});
  }
  if (result.allocator_retries > 0) {
    record["allocator_retries"] = result.allocator_retries;
  }
  return record;
}

planner::Json record_of(const StepBrokenDown& event) {
  return {{"event", "breakdown"},
          {"step", event.step},
          {"forward_seconds", event.seconds.forward},
          {"backward_seconds", event.seconds.backward},
          {"waiting_seconds", event.seconds.waiting},
          {"update_seconds", event.seconds.update}};
}

planner::Json record_of(const Evaluated& event) {
  planner::Json record{{"event", "eval"}, {"step", event.step}};
  record.update(evaluation_json(event.result));
  return record;
}

planner::Json record_of(const LossDiverged& event) {
  planner::Json record{{"event", "divergence"},
                       {"step", event.step},
                       {"loss", event.loss},
                       {"lowest_loss", event.trend.lowest}};
  if (event.kept_step) {
    record["kept_step"] = *event.kept_step;
  }
  return record;
}

planner::Json record_of(const checkpoints::CheckpointSaved& event) {
  return {{"event", "checkpoint"}, {"step", event.step},       {"pause_seconds", event.pause_seconds},
          {"bytes", event.bytes},  {"seconds", event.seconds}, {"shared_dir", event.is_in_shared_dir},
          {"branch", event.branch}};
}

planner::Json record_of(const checkpoints::CheckpointUploaded& event) {
  return {{"event", "upload"}, {"step", event.step}, {"bytes", event.bytes}, {"seconds", event.seconds}};
}

planner::Json record_of(const checkpoints::CheckpointFailed& event) {
  return {{"event", "checkpoint_failed"}, {"step", event.step}, {"error", event.cause}};
}

planner::Json record_of(const checkpoints::Preempted& event) {
  return {{"event", "stop"},
          {"step", event.step},
          {"signal", stop_signal_name(event.signal)},
          {"abandoned", event.abandons_work}};
}

}  // namespace

planner::Json evaluation_json(const Evaluation& evaluation) {
  planner::Json record = score_json(evaluation, evaluation.perplexity_of(evaluation));
  for (const auto& [name, score] : evaluation.sources) {
    planner::Json source{{"source", name.number}, {"name", name.files}};
    source.update(score_json(score, evaluation.perplexity_of(score)));
    record["sources"].push_back(std::move(source));
  }
  return record;
}

NamedMetrics named_metrics_in(const JsonValue& record) {
  NamedMetrics metrics;
  record.each_member([&](const std::string& key, const JsonValue& value) {
    if (value.is_number() && !is_standard_key(key)) {
      metrics.emplace_back(key, value.number());
    }
  });
  return metrics;
}

std::string jsonl_line(const Event& event, const std::string& run) {
  const planner::Json record = std::visit([](const auto& each) { return record_of(each); }, event);
  if (record.is_null()) {
    return "";
  }
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  planner::Json line{{"event", record.at("event")}, {"time", time.count()}};
  line.update(record);
  line["run"] = run;
  return line.dump(-1, ' ', false, planner::Json::error_handler_t::replace) + "\n";
}

}  // namespace braid::runtime
