// A job's [parallel] and [[switch]] tables, which docs/planner.md explains.
#pragma once

#include "config/toml/settings.h"
#include "planner/search/constraints.h"

namespace braid::config {

struct Switch {
  int64_t after_step = 0;
  parallel::PlanConstraints constraints;
};

/// Reads the keys that `plan_fields` lists.
parallel::PlanConstraints read_constraints(const Section& section);
std::vector<Switch> read_switches(const Settings& settings, const std::filesystem::path& file);

}  // namespace braid::config
