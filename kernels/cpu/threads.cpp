#include "kernels/cpu/threads.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace braid::kernels {

int cpu::threads_for(int64_t count, int64_t cost) {
  constexpr int64_t elements_worth_a_thread = 16384;
  const int64_t useful = std::min(count, count * cost / elements_worth_a_thread);
  return static_cast<int>(std::clamp<int64_t>(useful, 1, at::get_num_threads()));
}

void cpu::on_threads(int threads, c10::function_ref<void(Share)> body) {
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      body({static_cast<int>(index), threads});
    }
  });
}

}  // namespace braid::kernels
