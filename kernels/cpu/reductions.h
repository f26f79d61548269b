// Sums and maxima along a row, in a form that vectorises at any register width.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

namespace braid::kernels::cpu {

/// Folds `term(0)` to `term(count - 1)` with `combine`, calling each once. Thirty-two running results hide
/// the latency of each step, and fix the order of the arithmetic on every instruction set.
template <class Term, class Combine>
float fold(int64_t count, float identity, const Term& term, const Combine& combine) {
  constexpr int width = 32;
  std::array<float, width> partial;
  partial.fill(identity);
  int64_t start = 0;
  for (; start + width <= count; start += width) {
#pragma omp simd
    for (int lane = 0; lane < width; ++lane) {
      partial[lane] = combine(partial[lane], term(start + lane));
    }
  }
  const auto rest = static_cast<int>(count - start);
#pragma omp simd
  for (int lane = 0; lane < rest; ++lane) {
    partial[lane] = combine(partial[lane], term(start + lane));
  }
#pragma GCC unroll 5
  for (int half = width / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) {
      partial[lane] = combine(partial[lane], partial[lane + half]);
    }
  }
  return partial[0];
}

template <class Term>
float sum_over(int64_t count, const Term& term) {
  return fold(count, 0.0F, term, [](float a, float b) { return a + b; });
}

template <class Term>
float max_over(int64_t count, const Term& term) {
  return fold(count, std::numeric_limits<float>::lowest(), term,
              [](float a, float b) { return a > b ? a : b; });
}

}  // namespace braid::kernels::cpu
