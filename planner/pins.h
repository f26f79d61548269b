#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/plan.h"

namespace braid {

/// The parts of a plan that the user has chosen. The planner chooses the rest.
struct Pins {
  std::optional<int> data;
  std::optional<int> tensor;
  std::optional<int> pipeline;
  std::optional<int> zero;
  std::optional<int64_t> micro_batch;
  std::optional<double> recompute;
  std::optional<std::vector<int>> stage_blocks;
  std::optional<int64_t> memory_limit;  ///< For each rank's whole process.

  /// For messages, each key as the user wrote it: "tensor" gives "job.toml:14: parallel.tensor".
  std::map<std::string, std::string> subjects;

  /// Pins that leave only `plan`.
  static Pins exactly(const Plan& plan);

  /// These pins, with what they leave open taken from `earlier`. The degrees go together: naming one of
  /// them drops all the earlier ones.
  Pins over(const Pins& earlier) const;

  std::string subject(const std::string& key) const;
};

/// Every data × tensor × pipeline that uses all `ranks`, suits the model and keeps the pins, as plans with
/// only their degrees set. If there is none, throws bad input that says why.
std::vector<Plan> possible_degrees(const ModelSpec& spec, const Pins& pins, int ranks);

}  // namespace braid
