// The progress line, and evaluations, as a person reads them.
#pragma once

#include "runtime/metrics/events.h"

namespace braid::runtime {

/// The line after a step, if steps take `step_seconds`. It leaves out its least important parts as needed to
/// fit in `columns`.
std::string progress_line(const TrainingStarted& run, const StepFinished& step, double step_seconds,
                          int64_t columns);

/// One score of an evaluation, from its loss on: "2.3138, perplexity 10.11".
std::string describe_score(const Score& score, const Evaluation& evaluation);

}  // namespace braid::runtime
