// The GPUs of a build without CUDA.
#include "kernels/device.h"
#include "support/error.h"

namespace braid::kernels {

VisibleGpus visible_gpus() {
  return {.why_none = "this braid was built without CUDA, which `scripts/build --cuda` adds"};
}

std::unique_ptr<Device> open_gpu(int /*index*/) { throw bad_input("{}", visible_gpus().why_none); }

}  // namespace braid::kernels
