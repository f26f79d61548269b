// The data formats that a user's program has added.
#pragma once

#include "data/datasets/custom_data.h"

namespace braid::data {

/// Add to it only before any job is read.
inline std::vector<CustomData>& custom_formats() {
  static std::vector<CustomData> all;
  return all;
}

}  // namespace braid::data
