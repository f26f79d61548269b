// Sums down the columns of a tensor, as the gradients of biases and of norms' weights are.
#pragma once

#include <ATen/ops/empty.h>

#include <initializer_list>

#include "kernels/cpu/dispatch.h"

namespace braid::kernels::cpu {

/// Calls `body(target, rows, sums)` with each thread's range of the rows of `x`. It adds to `sums`, where it
/// has the same number of zeros for each of `totals`. Those then receive the threads' sums, if they are
/// defined. The first must be.
template <class Body>
void for_rows_with_sums(const at::Tensor& x, std::initializer_list<at::Tensor> totals, const Body& body) {
  const int64_t rows = row_count(x);
  const int threads = threads_for(rows, x.size(-1));
  const int64_t width = totals.begin()->numel();
  const int64_t each = round_up(width * std::ssize(totals), 32);  // No two threads write to one cache line.
  const at::Tensor memory = at::empty({threads, each}, at::kFloat);
  auto* by_thread = memory.data_ptr<float>();
  run(x, threads, [&](auto target, Share share) {
    float* sums = by_thread + share.index * each;
    std::fill_n(sums, each, 0.0F);
    body(target, split(rows, share), sums);
  });
  on_threads(threads_for(ceil_div(width, 64), int64_t{64} * threads), [&](Share share) {
    const Range columns = split(width, share, 64);
    const float* sums = by_thread + columns.begin;
    for (const at::Tensor& total : totals) {
      for (int thread = 0; total.defined() && thread < threads; ++thread) {
        auto* out = total.data_ptr<float>() + columns.begin;
        std::transform(out, out + columns.size(), sums + thread * each, out, std::plus<>());
      }
      sums += width;
    }
  });
}

}  // namespace braid::kernels::cpu
