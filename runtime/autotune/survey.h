// A running job's profile, but for its measurements.
#pragma once

#include "planner/cost/profile.h"
#include "runtime/engine/resources.h"

namespace braid {

/// The ranks' devices, nodes and machines, with rough rates. Every rank has the same.
Profile survey(const Resources& resources, bool on_gpus, Precision precision);

/// Collective. Notes what the largest process takes outside tensors, and what it may yet grow by: much if it
/// has still to run its first step, and little otherwise.
void measure_processes(Profile& profile, const Device& device, bool has_run, Communicator& world);

}  // namespace braid
