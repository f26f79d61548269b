#include "kernels/cpu/dispatch.h"

#include <ATen/Version.h>

#include <string>

namespace braid::kernels {

int cpu::vector_lanes() {
  static const int lanes = [] {
    const std::string capability = at::get_cpu_capability();
    return capability == "AVX512" ? 16 : capability == "AVX2" ? 8 : 4;
  }();
  return lanes;
}

bool cpu::multiplies_pairs() {
#if defined(__x86_64__)
  return vector_lanes() == 16 && __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_supports("amx-bf16");
#else
  return false;
#endif
}

}  // namespace braid::kernels
