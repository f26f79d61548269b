#pragma once

#include "config/job.h"

namespace braid {

/// The value that each key has come to, by default or otherwise, as text. Keys that have none are left out,
/// and the planner's are as the user gave them.
std::map<std::string, std::string> resolved_settings(const Job& job, Precision precision);

}  // namespace braid
