#include "planner/decision.h"

#include <fmt/ranges.h>

#include "support/text.h"
#include "support/units.h"

namespace braid::planner {
namespace {

std::string speed_changes_text(const std::vector<SpeedChange>& changes) {
  constexpr size_t most_named = 3;
  std::vector<std::string> parts;
  parts.reserve(changes.size());
  for (const auto& [rank, slowdown] : changes) {
    parts.push_back(slowdown > 1 ? fmt::format("rank {} runs at {:.0f}% of its speed", rank, 100 / slowdown)
                                 : fmt::format("rank {} has recovered", rank));
  }
  if (parts.size() > most_named) {
    parts[most_named - 1] = fmt::format("{} more have changed", parts.size() - most_named + 1);
    parts.resize(most_named);
  }
  return parts.empty() ? "" : fmt::format("{}; ", fmt::join(parts, ", "));
}

std::string cause_text(const DecisionReason& reason) {
  switch (reason.cause) {
    case DecisionCause::safe_start:
      return "a safe start, while the first steps are profiled";
    case DecisionCause::only_plan:
      return "the only plan that keeps [parallel] and fits";
    case DecisionCause::fastest_by_cached_profile:
      return "the fastest by an earlier profile";
    case DecisionCause::fastest_by_estimate:
      return "the fastest by estimate";
    case DecisionCause::scheduled_switch:
      return "as [[switch]] says";
    case DecisionCause::predicted_faster:
      return fmt::format("predicted to be {:.0f}% faster", 100 * (reason.speedup - 1));
    case DecisionCause::gain_too_small:
      return "staying, as a switch would gain too little";
    case DecisionCause::already_fastest:
      return "staying on the fastest plan";
    case DecisionCause::rolled_back:
      return fmt::format("going back, as the new plan has proved slower, at {} a step",
                         format_seconds(reason.step_seconds));
    case DecisionCause::fastest_as_learnt:
      return "the fastest by what this run has measured";
    case DecisionCause::nothing_changed:
      return "staying, as timing the ranks and links again has shown no change";
    case DecisionCause::trial:
      return fmt::format("trial {}", reason.trials);
    case DecisionCause::fastest_in_trials:
      return fmt::format("the fastest after {} of {}", counted(reason.trials, "trial"),
                         counted(reason.plans_tried, "plan"));
    case DecisionCause::out_of_memory:
      return fmt::format("falling back, as rank {} ran out of memory for {}", reason.failed_rank,
                         to_string(reason.failed_plan));
    case DecisionCause::out_of_memory_in_profiling:
      return fmt::format("staying, as rank {} ran out of memory while profiling", reason.failed_rank);
  }
  throw failure("a decision has the unknown cause {}", static_cast<int>(reason.cause));
}

}  // namespace

std::string to_string(const DecisionReason& reason) {
  return (reason.is_profile_renewed ? "profiled again; " : "") + speed_changes_text(reason.speed_changes) +
         cause_text(reason);
}

}  // namespace braid::planner
