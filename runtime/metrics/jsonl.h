// Events as lines of metrics.jsonl, which docs/running.md documents.
#pragma once

#include "runtime/metrics/events.h"

namespace braid::runtime {

/// The line for an event of `run`, stamped with the present time. Empty if the metrics do not record that
/// event.
std::string jsonl_line(const Event& event, const std::string& run);

}  // namespace braid::runtime
