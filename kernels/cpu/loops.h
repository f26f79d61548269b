// Loops along a row, and its sums and maxima, at any register width.
//
// A loop's body gets a place `at`, reads with `load(row, at)`, and writes with `store(row, at, value)`. With
// AVX-512 that place is some `Lanes`, and the values are `Floats`. Otherwise it is an index, and the
// vectoriser widens the loop.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "kernels/arithmetic.h"
#include "kernels/cpu/floats.h"

namespace braid::kernels {

template <class T>
float load(const T* from, int64_t at) {
  return from[at];
}

template <class T>
void store(T* to, int64_t at, float value) {
  to[at] = value;
}

namespace cpu {

/// Calls `body(at)` for `count` places, none of which may depend on another.
template <class Target, class Body>
void for_each(Target /*target*/, int64_t count, const Body& body) {
  if constexpr (Target::lanes == 16) {
    using Place = typename Target::Place;
    int64_t first = 0;
    for (; first + 16 <= count; first += 16) {
      body(Place{first});
    }
    if (first < count) {
      body(Place::up_to(first, count));
    }
  } else {
#pragma omp simd
    for (int64_t at = 0; at < count; ++at) {
      body(at);
    }
  }
}

namespace detail {

inline constexpr int running_results = 32;

template <class Place, class Term, class Combine>
float fold_registers(int64_t count, float identity, const Term& term, const Combine& combine) {
  using Values = decltype(term(Place{}));
  Values low = identity;
  Values high = identity;
  int64_t first = 0;
  for (; first + running_results <= count; first += running_results) {
    low = combine(low, term(Place{first}));
    high = combine(high, term(Place{first + 16}));
  }
  for (; first < count; first += 16) {
    const Place at = Place::up_to(first, count);
    low = where(at.active, combine(low, term(at)), low);
    std::swap(low, high);
  }
  Values all = combine(low, high);
  all = combine(all, all.template swapped<8>());
  all = combine(all, all.template swapped<4>());
  all = combine(all, all.template swapped<2>());
  return combine(all, all.template swapped<1>()).lanes[0];
}

template <class Term, class Combine>
float fold_elements(int64_t count, float identity, const Term& term, const Combine& combine) {
  std::array<float, running_results> partial;
  partial.fill(identity);
  int64_t start = 0;
  for (; start + running_results <= count; start += running_results) {
#pragma omp simd
    for (int lane = 0; lane < running_results; ++lane) {
      partial[lane] = combine(partial[lane], term(start + lane));
    }
  }
  const auto rest = static_cast<int>(count - start);
#pragma omp simd
  for (int lane = 0; lane < rest; ++lane) {
    partial[lane] = combine(partial[lane], term(start + lane));
  }
#pragma GCC unroll 5
  for (int half = running_results / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) {
      partial[lane] = combine(partial[lane], partial[lane + half]);
    }
  }
  return partial[0];
}

}  // namespace detail

/// Folds `term(at)` of `count` places with `combine`, calling it once for each. Thirty-two running results
/// hide the latency of each step, and fix the order of the arithmetic on every instruction set.
template <class Target, class Term, class Combine>
float fold(Target /*target*/, int64_t count, float identity, const Term& term, const Combine& combine) {
  if constexpr (Target::lanes == 16) {
    return detail::fold_registers<typename Target::Place>(count, identity, term, combine);
  } else {
    return detail::fold_elements(count, identity, term, combine);
  }
}

template <class Target, class Term>
float sum_over(Target target, int64_t count, const Term& term) {
  return fold(target, count, 0.0F, term, [](const auto& a, const auto& b) { return a + b; });
}

template <class Target, class Term>
float max_over(Target target, int64_t count, const Term& term) {
  return fold(target, count, std::numeric_limits<float>::lowest(), term,
              [](const auto& a, const auto& b) { return larger(a, b); });
}

}  // namespace cpu
}  // namespace braid::kernels
