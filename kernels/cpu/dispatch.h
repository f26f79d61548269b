// Runs one source loop on all of a rank's threads, compiled for each element type and instruction set.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cpu/loops.h"
#include "kernels/cpu/multipliers.h"
#include "kernels/cpu/threads.h"
#include "support/range.h"

namespace braid::kernels::cpu {

/// What a loop is being compiled for: its element type, the floats in one vector register, and how it
/// multiplies matrices.
template <class T, int Width, class Instructions = FloatMultiplier<Width>>
struct Target {
  using Element = T;
  using Multiplier = Instructions;
#if defined(__x86_64__)
  using Place = Lanes<Multiplier::per_word == 2>;
#endif
  static constexpr int lanes = Width;
  static constexpr bool has_own_products = Width >= 8 && std::is_same_v<T, typename Multiplier::Element>;

  /// The tensor's elements, or null if it is undefined.
  static T* data(const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
  }
};

/// The floats in a register of the widest instruction set that LibTorch finds, or that
/// `ATEN_CPU_CAPABILITY` holds it to.
int vector_lanes();

/// Whether that set rounds to bf16, and multiplies pairs of such elements.
bool multiplies_pairs();

/// Whether the processor also multiplies tiles of them, with AMX, and this process may.
bool multiplies_tiles();

/// Whether `run` gives tensors of `like`'s type a target with its own products, and those are the fastest.
inline bool has_own_products(const at::Tensor& like) {
  return like.scalar_type() == at::kFloat
             ? vector_lanes() >= 8
             : like.scalar_type() == at::kBFloat16 && multiplies_pairs() && !multiplies_tiles();
}

namespace detail {

// `flatten` inlines the whole loop here, where the compiler may use the wider instructions. Nothing
// else is compiled with them, so the program still runs on any processor.
#if defined(__x86_64__)
template <class T, class Body>
[[BRAID_AVX512, gnu::flatten]] void with_avx512(const Body& body, Share share) {
  body(Target<T, 16>{}, share);
}

template <class T, class Body>
[[BRAID_AVX2, gnu::flatten]] void with_avx2(const Body& body, Share share) {
  body(Target<T, 8>{}, share);
}

template <class Body>
[[BRAID_PAIRS, gnu::flatten]] void with_pairs(const Body& body, Share share) {
  body(Target<Bf16, 16, PairMultiplier>{}, share);
}
#endif

template <class T, class Body>
void with_best(const Body& body, Share share) {
#if defined(__x86_64__)
  if constexpr (std::is_same_v<T, Bf16>) {
    if (multiplies_pairs()) {
      return with_pairs(body, share);
    }
  }
  if (vector_lanes() == 16) {
    return with_avx512<T>(body, share);
  }
  if (vector_lanes() == 8) {
    return with_avx2<T>(body, share);
  }
#endif
  body(Target<T, 4>{}, share);
}

}  // namespace detail

/// Calls `body(target, share)` on each of `threads` threads, for tensors of `like`'s type.
template <class Body>
void run(const at::Tensor& like, int threads, const Body& body) {
  const at::ScalarType type = like.scalar_type();
  TORCH_CHECK(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
              "the tuned CPU kernels take fp32, bf16 or fp16");
  on_threads(threads, [&](Share share) {
    if (type == at::kBFloat16) {
      return detail::with_best<Bf16>(body, share);
    }
    if (type == at::kHalf) {
      return detail::with_best<Fp16>(body, share);
    }
    detail::with_best<float>(body, share);
  });
}

inline int64_t row_count(const at::Tensor& x) { return x.numel() / x.size(-1); }

/// Calls `body(target, rows)` with each thread's range of the rows of `x`.
template <class Body>
void for_rows(const at::Tensor& x, const Body& body) {
  const int64_t rows = row_count(x);
  run(x, threads_for(rows, x.size(-1)), [&](auto target, Share share) { body(target, split(rows, share)); });
}

/// Calls `body(target, elements)` with each thread's range of the elements of `x`.
template <class Body>
void for_elements(const at::Tensor& x, const Body& body) {
  const int64_t count = x.numel();
  run(x, threads_for(count, 1), [&](auto target, Share share) { body(target, split(count, share, 64)); });
}

}  // namespace braid::kernels::cpu
