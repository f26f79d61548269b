// The names of all job keys, and the check for unknown ones.
#pragma once

#include <set>

#include "config/toml/settings.h"

namespace braid::config {

/// Every key that a job may have, by table.
const std::map<std::string, std::vector<std::string>>& job_keys();

/// Fine-tuning needs a lower rate, or the model forgets its pretraining.
constexpr double default_lr(bool is_pretrained, bool is_dpo) {
  if (is_dpo) {
    return 1e-6;
  }
  return is_pretrained ? 5e-5 : 1e-3;
}

/// The one of the `known` dotted keys that `key` is most likely a typo for.
std::string nearest_key(const std::string& key, const std::set<std::string>& known);

/// Throws bad input for the first unknown key or table, and suggests a known one.
void check_keys(const Settings& settings);

}  // namespace braid::config
