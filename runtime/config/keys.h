#pragma once

#include "runtime/config/settings.h"

namespace braid {

/// Every key that a job may have, by table.
const std::map<std::string, std::vector<std::string>>& job_keys();

/// Throws bad input for the first unknown key or table, naming the nearest known one.
void check_keys(const Settings& settings);

}  // namespace braid
