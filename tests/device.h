// The kernel and rank suites run on the CPU, or with BRAID_TEST_DEVICE=cuda on a GPU, real or simulated.
#pragma once

#include "config/schema/job.h"
#include "support/machine.h"

namespace braid {

inline bool testing_gpu() { return environment_variable("BRAID_TEST_DEVICE") == "cuda"; }

inline config::DeviceChoice device_choice() {
  return testing_gpu() ? config::DeviceChoice::cuda : config::DeviceChoice::cpu;
}

}  // namespace braid
