#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/plan/advice.h"
#include "planner/json.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

// Of tokens, or else of samples.
double rate_of(const Advice& advice, const planner::Candidate& candidate) {
  return static_cast<double>(advice.tokens > 0 ? advice.tokens : advice.samples) / candidate.seconds();
}

std::string ranking(const Advice& advice) {
  const bool has_prices = advice.plans.front().price_per_hour > 0;
  const auto row = [&](const auto& place, const auto& step, const auto& tokens, const auto& memory,
                       const auto& devices, const auto& whole, const auto& cost, const auto& plan) {
    return fmt::format("{:>3} {:>9} {:>11} {:>10} {:>7}{}{}  {}\n", place, step, tokens, memory, devices,
                       advice.has_steps ? fmt::format(" {:>8}", whole) : "",
                       has_prices ? fmt::format(" {:>11}", cost) : "", plan);
  };
  std::string text = row("", "step", advice.tokens > 0 ? "tokens/s" : "samples/s", "memory", "devices", "job",
                         advice.has_steps ? "cost" : "cost/step", "plan");
  int place = 0;
  for (const planner::Candidate& each : advice.plans) {
    text += row(++place, format_seconds(each.seconds()), format_count(std::llround(rate_of(advice, each))),
                format_bytes(each.memory.total()), each.plan.ranks(),
                format_clock(advice.goal.seconds_of(each.seconds())),
                fmt::format("{:.{}f}", advice.goal.cost_of(each.seconds(), each.price_per_hour),
                            advice.has_steps ? 2 : 4),
                to_string(each.plan));
  }
  return text;
}

std::string where_time_goes(const planner::TimeUse& time) {
  std::vector<std::string> parts;
  for (size_t part = 0; part < time.parts.size(); ++part) {
    const double percent = 100 * time.parts[part] / time.total();
    const bool is_wait = part == planner::TimeUse::tensor || part == planner::TimeUse::data ||
                         part == planner::TimeUse::pipeline || part == planner::TimeUse::all_to_all;
    if (percent >= 0.05) {
      std::string name(planner::TimeUse::names[part]);
      std::ranges::replace(name, '_', '-');
      parts.push_back(fmt::format("{}{} {:.1f}%", name, is_wait ? " waits" : "", percent));
    }
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

// By how much the best plan with one tensor degree takes longer, or costs more.
double gain_over_uniform(const Advice& advice, const planner::Candidate& uniform) {
  const planner::Goal objective{.least_cost = advice.goal.least_cost};
  return objective.score(uniform) / objective.score(advice.plans.front()) - 1;
}

std::string comparison_with_uniform(const Advice& advice) {
  if (!advice.best_uniform) {
    return "No plan with one tensor degree for all stages was found to fit.\n";
  }
  const planner::Candidate& uniform = *advice.best_uniform;
  return fmt::format("The best plan with one tensor degree for all stages {} {:.1f}% {}, at {} a step: {}.\n",
                     advice.goal.least_cost ? "costs" : "takes", 100 * gain_over_uniform(advice, uniform),
                     advice.goal.least_cost ? "more" : "longer", format_seconds(uniform.seconds()),
                     to_string(uniform.plan));
}

// Numbers, strings and lists of numbers are written alike in JSON and in TOML.
std::string parallel_table(const parallel::Plan& plan) {
  std::string text = "[parallel]\n";
  const planner::Json keys = planner::to_json(plan);
  for (const auto& [key, value] : keys.items()) {
    text += fmt::format("{} = {}\n", key,
                        value.is_array() ? fmt::to_string(value.get<std::vector<int64_t>>()) : value.dump());
  }
  return text;
}

}  // namespace

std::string advice_text(const Advice& advice) {
  const planner::Candidate& best = advice.plans.front();
  std::string text = fmt::format("Plans for {}\n", advice.heading);
  for (const std::string& note : advice.notes) {
    text += fmt::format("Note: {}.\n", note);
  }
  text += "\n" + ranking(advice);
  text += fmt::format("\nThe first plan's time: {}.\nThe rank nearest its limit takes {} of {}: {}.\n",
                      where_time_goes(best.time), format_bytes(best.fullest.total()),
                      format_bytes(best.fullest.limit), to_string(best.fullest));
  if (best.plan.ranks() < advice.devices) {
    text += fmt::format("It uses {} of the {}, in {}.\n", best.plan.ranks(),
                        counted(advice.devices, "device"), counted(best.nodes, "node"));
  }
  if (best.traffic.bytes > 0) {
    text +=
        fmt::format("Each step sends {} between zones{}.\n", format_bytes(std::llround(best.traffic.bytes)),
                    best.traffic.cost > 0 ? fmt::format(", which costs {:.4g}", best.traffic.cost) : "");
  }
  if (advice.compares_with_uniform) {
    text += comparison_with_uniform(advice);
  }
  if (!advice.alternatives.empty()) {
    text +=
        "\nThe usual alternatives, each on all the devices, at its best with 1F1B and no further options:\n";
  }
  for (const planner::Alternative& other : advice.alternatives) {
    text += fmt::format("  {} {}.\n", other.name, other.verdict);
  }
  return text + fmt::format("\nTo run it on {}, put this in the job file:\n\n{}",
                            counted(best.plan.ranks(), "rank"), parallel_table(best.plan));
}

std::string advice_json(const Advice& advice) {
  planner::Json json{{"plans", planner::Json::array()},
                     {"alternatives", planner::Json::array()},
                     {"notes", advice.notes},
                     {"search_seconds", advice.search_seconds}};
  for (size_t index = 0; index < advice.plans.size(); ++index) {
    const planner::Candidate& candidate = advice.plans[index];
    planner::Json& entry = json["plans"].emplace_back(planner::to_json(candidate));
    entry["switch_bytes"] = advice.switch_bytes[index];
    entry[advice.tokens > 0 ? "tokens_per_second" : "samples_per_second"] = rate_of(advice, candidate);
    if (candidate.price_per_hour > 0) {
      entry["price_per_hour"] = candidate.price_per_hour;
    }
    if (!advice.has_steps) {
      continue;
    }
    entry["job_seconds"] = advice.goal.seconds_of(candidate.seconds());
    if (candidate.price_per_hour > 0) {
      entry["job_cost"] = advice.goal.cost_of(candidate.seconds(), candidate.price_per_hour);
    }
  }
  if (const std::optional<planner::Candidate>& uniform = advice.best_uniform) {
    json["best_uniform"] = planner::to_json(*uniform);
    json["gain_over_uniform"] = gain_over_uniform(advice, *uniform);
  }
  for (const planner::Alternative& other : advice.alternatives) {
    planner::Json& entry = json["alternatives"].emplace_back(
        planner::Json{{"name", other.name}, {"verdict", other.verdict}, {"fits", other.candidate.fits()}});
    entry.update(planner::to_json(other.candidate));
  }
  return json.dump() + "\n";
}

}  // namespace braid::cli
