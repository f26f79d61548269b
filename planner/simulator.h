#pragma once

#include "planner/memory.h"
#include "planner/profile.h"

namespace braid {

/// The time of one step, found by walking the program that the executor would run. Each stage has a clock
/// for compute and a queue of transfers, so overlap and pipeline bubbles come out by themselves.
double step_seconds(const Layout& layout, const Workload& workload, const Profile& profile);

/// Roughly how long it takes to move the state into a layout.
double switch_seconds(const Layout& to, const Workload& workload, const Profile& profile);

}  // namespace braid
