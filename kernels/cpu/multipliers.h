// The instructions that Braid's own products are made of.
//
// Each multiplies words of 32 bits, and adds the results to fp32 sums. A word is one float, or two bf16
// elements that are neighbours in the product's depth. Either kind is stored and moved as a float.
//
// Vectors are passed by pointer, as Clang assumes that a reference to one is aligned to its full size.
#pragma once

#include <cstring>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/narrow.h"

namespace braid::kernels::cpu {

template <int Lanes>
struct FloatMultiplier {
  using Element = float;
  static constexpr int lanes = Lanes;
  static constexpr int per_word = 1;
  // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent vector size from an alias, and from `auto`.
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float)), aligned(4), may_alias));

  /// *sums += the word at `left` × each word at `right`.
  static void add(Vector* sums, const void* left, const Vector* right) {
    *sums += *static_cast<const float*>(left) * *right;
  }

  static void widen(Vector* to, const float* from) { *to = *reinterpret_cast<const Vector*>(from); }
  static void narrow(float* to, const Vector* from) { *reinterpret_cast<Vector*>(to) = *from; }
  static void load_words(Vector* words, const float* from, int64_t /*to_second*/) { widen(words, from); }
};

#if defined(__x86_64__)
struct PairMultiplier {
  using Element = Bf16;
  static constexpr int lanes = 16;
  static constexpr int per_word = 2;
  using Vector = FloatMultiplier<lanes>::Vector;

  [[BRAID_PAIRS]] static void add(Vector* sums, const void* left, const Vector* right) {
    float word = 0;
    std::memcpy(&word, left, sizeof(word));
    *sums = _mm512_dpbf16_ps(*sums, (__m512bh)_mm512_set1_ps(word), (__m512bh)*right);
  }

  [[BRAID_PAIRS]] static void widen(Vector* to, const Bf16* from) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    *to = (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
  }

  /// Rounds a register's floats.
  [[BRAID_PAIRS]] static void narrow(Bf16* to, const Vector* from) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(*from));
  }

  /// Rounds two neighbouring registers' floats.
  [[BRAID_PAIRS]] static void narrow_two(Vector* words, const Vector* from) {
    *words = (__m512)_mm512_cvtne2ps_pbh(from[1], from[0]);
  }

  /// Rounds two registers' floats, and makes a word of each lane's two.
  [[BRAID_PAIRS]] static void join(Vector* words, const Vector* first, const Vector* second) {
    interleave_halves(words, (__m512i)_mm512_cvtne2ps_pbh(*second, *first));
  }

  /// Makes a word of each element at `from`, and the one that is `to_second` further on.
  [[BRAID_PAIRS]] static void load_words(Vector* words, const Bf16* from, int64_t to_second) {
    const __m256i first = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    const __m256i second = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + to_second));
    interleave_halves(words, _mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1));
  }

 private:
  [[BRAID_PAIRS]] static void interleave_halves(Vector* words, __m512i halves) {
    const __m512i lanes_in_turn = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24,
                                                   8, 23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    *words = (__m512)_mm512_permutexvar_epi16(lanes_in_turn, halves);
  }
};
#endif

}  // namespace braid::kernels::cpu
