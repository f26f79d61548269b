// Events as lines of metrics.jsonl, which docs/running.md documents.
#pragma once

#include "planner/json.h"
#include "runtime/metrics/events.h"
#include "support/json.h"

namespace braid::runtime {

/// The line for an event of `run`, stamped with the present time. Empty if the metrics do not record that
/// event.
std::string jsonl_line(const Event& event, const std::string& run);

/// The keys that an `eval` event and `braid eval --json` share.
planner::Json evaluation_json(const Evaluation& evaluation);

/// The model's own metrics in a logged `step` or `eval` event, or in one of its `sources`, sorted by name.
NamedMetrics named_metrics_in(const JsonValue& record);

}  // namespace braid::runtime
