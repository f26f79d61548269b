#include "kernels/cpu/dispatch.h"

#include <ATen/Version.h>
#include <sys/syscall.h>
#include <unistd.h>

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
  return vector_lanes() == 16 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool cpu::multiplies_tiles() {
#if defined(__x86_64__)
  // Linux saves the tiles' state only for a process that has asked. Older headers lack these two names.
  constexpr int arch_req_xcomp_perm = 0x1023;
  constexpr int xfeature_xtiledata = 18;
  static const bool is_granted = multiplies_pairs() && __builtin_cpu_supports("amx-bf16") &&
                                 ::syscall(SYS_arch_prctl, arch_req_xcomp_perm, xfeature_xtiledata) == 0;
  return is_granted;
#else
  return false;
#endif
}

}  // namespace braid::kernels
