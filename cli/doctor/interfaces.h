#pragma once

#include "support/health.h"

namespace braid {

/// This machine's network interfaces that are up, and whether the variables of NCCL and UCX name any of them.
std::vector<Diagnosis> check_interfaces();

}  // namespace braid
