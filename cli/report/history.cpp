#include "cli/report/history.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <ranges>

#include "planner/json.h"
#include "runtime/metrics/bucket_history.h"
#include "runtime/metrics/jsonl.h"
#include "runtime/metrics/metrics_log.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

std::string plain(const auto& value) {
  return value.is_string() ? value.template get<std::string>() : value.dump();
}

// With the keys of [parallel], less those that say nothing here.
std::string describe_plan(const planner::Json& record) {
  const planner::Json plan = record.is_object() ? record.value("plan", planner::Json()) : planner::Json();
  if (!plan.is_object()) {
    return "";
  }
  std::vector<std::string> parts;
  for (const auto& [key, value] : plan.items()) {
    const bool is_for_stages = key == "schedule" || key == "stage_blocks";
    if ((is_for_stages && plan.value("pipeline", planner::Json()) == 1) ||
        (key == "recompute" && value == 0)) {
      continue;
    }
    parts.push_back(value == true ? key : key + " " + plain(value));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

RunHistory::Choice logged_choice(const runtime::LoggedEvent& event, std::string_view line) {
  const planner::Json record = planner::Json::parse(line);  // This type keeps the order of the keys.
  RunHistory::Choice choice{.plan = describe_plan(record),
                            .reason = event.text("reason"),
                            .predicted_seconds = event.number("predicted_seconds"),
                            .predicted_peak_bytes = event.number("predicted_peak_bytes"),
                            .is_trial = event.kind == "plan_trial"};
  for (const planner::Json& entry : record.value("candidates", planner::Json())) {
    const auto number = [&](const char* key) {
      return entry.contains(key) && entry[key].is_number() ? entry[key].get<double>() : NAN;
    };
    choice.candidates.push_back({.plan = describe_plan(entry),
                                 .predicted_seconds = number("predicted_seconds"),
                                 .uncertainty = number("uncertainty"),
                                 .predicted_peak_bytes = number("predicted_peak_bytes"),
                                 .measured_steps = number("measured_steps")});
  }
  return choice;
}

std::string describe_generation(const runtime::LoggedEvent& event) {
  std::vector<std::string> nodes;
  const JsonValue listed = event.fields["nodes"];
  for (const nlohmann::json& node : listed.raw()) {
    nodes.push_back(plain(node));
  }
  return fmt::format("{}; now world {} on {}", event.text("reason"), event.number("world"),
                     fmt::join(nodes, ", "));
}

RunHistory::Score logged_score(const JsonValue& record) {
  const auto number = [&](const char* key) { return record[key].is_number() ? record[key].number() : NAN; };
  return {.source = record["name"].is_string() ? record["name"].string() : "",
          .loss = number("loss"),
          .perplexity = number("perplexity")};
}

// Empty unless it is a list of lists of numbers.
std::vector<std::vector<double>> logged_loads(const JsonValue& record) {
  const auto is_layer = [](const nlohmann::json& layer) {
    return layer.is_array() && !layer.empty() && std::ranges::all_of(layer, &nlohmann::json::is_number);
  };
  const nlohmann::json& layers = record.raw();
  return layers.is_array() && std::ranges::all_of(layers, is_layer)
             ? layers.get<std::vector<std::vector<double>>>()
             : std::vector<std::vector<double>>();
}

std::vector<std::string> logged_names(const JsonValue& record) {
  const nlohmann::json& names = record.raw();
  return names.is_array() && std::ranges::all_of(names, &nlohmann::json::is_string)
             ? names.get<std::vector<std::string>>()
             : std::vector<std::string>();
}

class HistoryReader {
 public:
  void take(std::string_view line) {
    const runtime::LoggedEvent event(line);
    const std::string& kind = event.kind;
    const int64_t step = event.step;
    if (kind == "step") {
      take_step(event);
    } else if (kind == "eval") {
      take_evaluation(event);
    } else if (kind == "checkpoint") {
      history_.saves[step] =
          fmt::format("saved, pausing for {}", format_seconds(event.number("pause_seconds")));
    } else if (kind == "generation") {
      membership_ = describe_generation(event);
      is_first_generation_ = !(event.number("number") > 1);
    } else if (kind == "plan" || kind == "plan_trial") {
      go_on_after(step);
      history_.plans[step] = logged_choice(event, line);
    } else if (kind.empty()) {
      ++history_.damaged_lines;
    }
  }

  RunHistory& history() { return history_; }

 private:
  void take_step(const runtime::LoggedEvent& event) {
    history_.steps[event.step] = {.loss = event.number("loss"),
                                  .seconds = event.number("seconds"),
                                  .samples = event.number("samples"),
                                  .tokens = event.tokens(),
                                  .peak_bytes = event.number("peak_bytes"),
                                  .lr = event.number("lr"),
                                  .grad_norm = event.number("grad_norm"),
                                  .epoch = event.number("epoch")};
    for (const auto& [name, value] : runtime::named_metrics_in(event.fields)) {
      history_.metrics[name].training[event.step] = value;
    }
    if (auto loads = logged_loads(event.fields["expert_loads"]); !loads.empty()) {
      // Only the last that is not undone will be shown, and a run seldom goes back further than this.
      constexpr size_t most_kept = 100;
      history_.expert_layers = logged_names(event.fields["expert_layers"]);
      history_.expert_loads[event.step] = std::move(loads);
      if (history_.expert_loads.size() > most_kept) {
        history_.expert_loads.erase(history_.expert_loads.begin());
      }
    }
  }

  void take_evaluation(const runtime::LoggedEvent& event) {
    std::vector<RunHistory::Score>& scores = history_.evaluations[event.step] = {logged_score(event.fields)};
    for (const JsonValue& source : event.sources()) {
      scores.push_back(logged_score(source));
    }
    for (const auto& [name, value] : runtime::named_metrics_in(event.fields)) {
      history_.metrics[name].validation[event.step] = value;
    }
    if (const double accuracy = event.number("accuracy"); !std::isnan(accuracy)) {
      history_.metrics["accuracy"].validation[event.step] = accuracy;
    }
  }

  // Every start has a plan, so this is where a step back shows.
  void go_on_after(int64_t step) {
    if (step == 0 && (membership_.empty() || is_first_generation_)) {
      membership_.clear();
      history_ = {.damaged_lines = history_.damaged_lines};
    }
    const auto is_later = [&](const auto& entry) { return entry.first > step; };
    history_.replayed_steps += static_cast<int64_t>(std::erase_if(history_.steps, is_later));
    std::erase_if(history_.evaluations, is_later);
    for (auto& [name, metric] : history_.metrics) {
      std::erase_if(metric.training, is_later);
      std::erase_if(metric.validation, is_later);
    }
    std::erase_if(history_.plans, is_later);
    std::erase_if(history_.saves, is_later);
    std::erase_if(history_.expert_loads, is_later);
    if (!membership_.empty()) {
      history_.memberships.emplace(step, std::exchange(membership_, {}));
    }
  }

  RunHistory history_;
  std::string membership_;  // A change, until the plan after it says at which step.
  bool is_first_generation_ = false;
};

}  // namespace

RunHistory read_history(const std::filesystem::path& output_dir) {
  HistoryReader reader;
  const std::vector<std::string> lines =
      split_at(is_in_bucket(output_dir) ? runtime::read_bucket_history(output_dir, std::nullopt)
                                        : runtime::read_metrics(output_dir),
               "\n");
  // A folder may have served other runs too, even at the same time as this one.
  runtime::RunFilter last_run{.takes_untagged = true};
  for (const std::string& line : std::views::reverse(lines)) {
    const runtime::LoggedEvent event(line);
    if (event.kind != "step") {
      continue;
    }
    last_run.run = event.text("run");
    break;
  }
  for (const std::string& line : lines) {
    if (!line.empty() && last_run.takes(line)) {
      reader.take(line);
    }
  }
  return std::move(reader.history());
}

}  // namespace braid::cli
