#include "parallel/comm/device_groups.h"
#include "support/error.h"

namespace braid::parallel {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it.
std::unique_ptr<Communicator> nccl_group(std::unique_ptr<Communicator> /*host*/, at::Device /*device*/) {
  throw bad_input("this braid was built without NCCL, which `scripts/build --cuda` adds");
}

}  // namespace braid::parallel
