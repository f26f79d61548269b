// An all-gather of JSON values.
#pragma once

#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"

namespace braid::checkpoints {

/// Every rank's value, in rank order. They travel in a binary form, as they may hold paths, which need not be
/// UTF-8.
inline std::vector<nlohmann::json> gather_values(parallel::Communicator& group, const nlohmann::json& mine) {
  std::string bytes;
  nlohmann::json::to_msgpack(mine, bytes);
  std::vector<nlohmann::json> all;
  for (const std::string& theirs : gather_text(group, bytes)) {
    all.push_back(nlohmann::json::from_msgpack(theirs));
  }
  return all;
}

}  // namespace braid::checkpoints
