// Plans and profiles as JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "planner/step_time_model.h"

namespace braid::planner {

using Json = nlohmann::ordered_json;

/// With the keys of [parallel]. Those that are off by default appear only when on.
Json to_json(const parallel::Plan& plan);
parallel::Plan plan_from(const Json& json, const ModelSpec& spec);

/// Its plan, and what is expected of it.
Json to_json(const Candidate& candidate);

/// What a run has measured, and of which model.
struct StoredProfile {
  /// All that a block's time depends on, but for the device. The number of layers is no part of it.
  std::string subject;
  Profile profile;
  int64_t step = 0;                    ///< After which it was written.
  std::optional<StepTimeModel> model;  ///< What the real steps had shown by then.
};

std::string to_text(const StoredProfile& stored);
/// Throws bad input, which starts with `source`, unless `text` is a complete and consistent profile.
StoredProfile parse_profile(const std::string& text, const std::string& source);

}  // namespace braid::planner
