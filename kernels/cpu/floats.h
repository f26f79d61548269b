// One AVX-512 register of floats, for the functions of kernels/arithmetic.h.
//
// The vectoriser would take about twice as many instructions for them, as it does not find those for
// exponentials and for rounding to 16 bits.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

#include <cstdint>

#include "kernels/cpu/narrow.h"

#define BRAID_AVX2 gnu::target("avx2,fma")
#define BRAID_AVX512 gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
#define BRAID_PAIRS gnu::target("avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")

namespace braid::kernels::cpu {

struct Floats {
  [[BRAID_AVX512]] Floats(float each) : lanes(_mm512_set1_ps(each)) {}
  [[BRAID_AVX512]] Floats(__m512 all) : lanes(all) {}
  // As it is not trivial, functions pass this type alike whatever instructions they are compiled for.
  // NOLINTNEXTLINE(modernize-use-equals-default)
  [[BRAID_AVX512]] Floats(const Floats& other) : lanes(other.lanes) {}
  Floats& operator=(const Floats&) = default;

  [[BRAID_AVX512]] Floats operator-() const { return -lanes; }
  [[BRAID_AVX512]] friend Floats operator+(const Floats& a, const Floats& b) { return a.lanes + b.lanes; }
  [[BRAID_AVX512]] friend Floats operator-(const Floats& a, const Floats& b) { return a.lanes - b.lanes; }
  [[BRAID_AVX512]] friend Floats operator*(const Floats& a, const Floats& b) { return a.lanes * b.lanes; }
  [[BRAID_AVX512]] friend __mmask16 operator<(const Floats& a, const Floats& b) {
    return _mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LT_OQ);
  }
  [[BRAID_AVX512]] friend __mmask16 operator<=(const Floats& a, const Floats& b) {
    return _mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LE_OQ);
  }

  [[BRAID_AVX512]] friend Floats where(__mmask16 condition, const Floats& chosen, const Floats& otherwise) {
    return _mm512_mask_blend_ps(condition, otherwise.lanes, chosen.lanes);
  }
  [[BRAID_AVX512]] friend Floats magnitude(const Floats& x) { return _mm512_abs_ps(x.lanes); }
  [[BRAID_AVX512]] friend Floats larger(const Floats& a, const Floats& b) {
    return _mm512_max_ps(a.lanes, b.lanes);
  }
  [[BRAID_AVX512]] friend Floats reciprocal(const Floats& x) { return 1 / x.lanes; }

  /// Its error is that of rounding x, and one part in ten million more. It too gives 0 below -87.
  [[BRAID_AVX512]] friend Floats fast_exp(const Floats& x) {
    const __m512 power = x.lanes * 1.44269504F;
    const __m512 r = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const __m512 two_to_r =
        1 +
        r * (0.693151312F + r * (0.240164444F + r * (0.055799935F + r * (0.009017F + r * 0.00186714452F))));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x.lanes, _mm512_set1_ps(-87), _CMP_NLT_UQ), two_to_r,
                                  power);
  }

  /// Each lane takes the value of the one whose number differs from its own in the bit `Distance`.
  template <int Distance>
  [[BRAID_AVX512]] Floats swapped() const {
    if constexpr (Distance >= 4) {
      return _mm512_shuffle_f32x4(lanes, lanes, Distance == 8 ? 0b01001110 : 0b10110001);
    } else {
      return _mm512_permute_ps(lanes, Distance == 2 ? 0b01001110 : 0b10110001);
    }
  }

  __m512 lanes;
};

/// Up to 16 neighbouring places in an array. `RoundsToBf16` says that there is an instruction for that.
template <bool RoundsToBf16>
struct Lanes {
  static constexpr __mmask16 all = 0xFFFF;

  int64_t first;
  __mmask16 active = all;  ///< The others load as zeros, and are not stored.

  static Lanes up_to(int64_t begin, int64_t end) {
    return {begin, end - begin >= 16 ? all : static_cast<__mmask16>((1U << (end - begin)) - 1)};
  }

  [[BRAID_AVX512]] friend Floats load(const float* from, Lanes at) {
    return at.active == all ? _mm512_loadu_ps(from + at.first)
                            : _mm512_maskz_loadu_ps(at.active, from + at.first);
  }
  [[BRAID_AVX512]] friend Floats load(const Bf16* from, Lanes at) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(at.load_halves(from)), 16));
  }
  [[BRAID_AVX512]] friend Floats load(const Fp16* from, Lanes at) {
    return _mm512_cvtph_ps(at.load_halves(from));
  }

  [[BRAID_AVX512]] friend void store(float* to, Lanes at, const Floats& x) {
    if (at.active == all) {
      _mm512_storeu_ps(to + at.first, x.lanes);
    } else {
      _mm512_mask_storeu_ps(to + at.first, at.active, x.lanes);
    }
  }
  [[BRAID_AVX512]] friend void store(Fp16* to, Lanes at, const Floats& x) {
    at.store_halves(to, _mm512_cvtps_ph(x.lanes, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
  friend void store(Bf16* to, Lanes at, const Floats& x) {
    if constexpr (RoundsToBf16) {
      at.store_by_instruction(to, x);
    } else {
      at.store_by_integers(to, x);
    }
  }

 private:
  template <class Half>
  [[BRAID_AVX512]] __m256i load_halves(const Half* from) const {
    return _mm256_maskz_loadu_epi16(active, from + first);
  }

  template <class Half>
  [[BRAID_AVX512]] void store_halves(Half* to, __m256i halves) const {
    _mm256_mask_storeu_epi16(to + first, active, halves);
  }

  [[BRAID_PAIRS]] void store_by_instruction(Bf16* to, const Floats& x) const {
    store_halves(to, (__m256i)_mm512_cvtneps_pbh(x.lanes));
  }

  [[BRAID_AVX512]] void store_by_integers(Bf16* to, const Floats& x) const {
    const auto bits = (__v16su)x.lanes;
    const __v16su nearest_even = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
    const __mmask16 is_number = _mm512_cmp_ps_mask(x.lanes, x.lanes, _CMP_ORD_Q);
    store_halves(to, _mm512_mask_cvtepi32_epi16(_mm256_set1_epi16(0x7FC0), is_number, (__m512i)nearest_even));
  }
};

}  // namespace braid::kernels::cpu
#endif
