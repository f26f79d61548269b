// Lays a block of an operand out in the order in which a product reads it.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/matrix.h"
#include "support/range.h"

namespace braid::kernels::cpu {

/// Copies a matrix of `depth` rows into strips of `Width` columns, each a row of words after another. The
/// rows or the columns of the matrix are contiguous. Zeros fill the last strip, and the last word of an odd
/// depth.
template <int Width, class T>
class Packer {
 public:
  Packer(MatrixOf<T> from, int64_t depth) : from_(from), depth_(depth), words_(ceil_div(depth, per_word)) {}

  void pack(float* to, int64_t columns) const {
    const int64_t whole = columns / Width * Width;
    const int64_t done = from_.column_step == 1 ? copy_rows(to, whole) : copy_columns(to, whole);
    for (int64_t column = 0; column < columns; column += Width) {
      const int64_t count = std::min<int64_t>(Width, columns - column);
      for (int64_t word = column < whole ? done : 0; word < words_; ++word) {
        float* out = to + column * words_ + word * Width;
        std::fill_n(out, Width, 0.0F);
        for (int64_t part = 0; part < std::min(per_word, depth_ - word * per_word); ++part) {
          const T* in = from_.from_column(column).row(word * per_word + part);
          for (int64_t i = 0; i < count; ++i) {
            std::memcpy(reinterpret_cast<char*>(out + i) + part * sizeof(T), in + i * from_.column_step,
                        sizeof(T));
          }
        }
      }
    }
  }

 private:
  static constexpr int64_t per_word = sizeof(uint32_t) / sizeof(T);

  // These two fill whole strips, and give the number of their words that they got to.
  int64_t copy_rows(float* to, int64_t columns) const {
    constexpr int64_t together = 8 / per_word;
    const int64_t words = depth_ / per_word;
    for (int64_t first = 0; first < words; first += together) {
      const int64_t end = std::min(words, first + together);
      for (int64_t column = 0; column < columns; column += Width) {
        for (int64_t word = first; word < end; ++word) {
          const T* in = from_.row(word * per_word) + column;
          for (int64_t part = 0; part < per_word; ++part) {
            for (int i = 0; i < Width; i += 64 / sizeof(T)) {
              __builtin_prefetch(in + (8 + part) * from_.row_step + i);
            }
          }
          copy_row(to + column * words_ + word * Width, in);
        }
      }
    }
    return words;
  }

  int64_t copy_columns(float* to, int64_t columns) const {
    if constexpr (Width % 4 != 0) {
      return 0;
    }
    const int64_t words = depth_ / per_word / 4 * 4;
    for (int64_t column = 0; column < columns; column += 4) {
      const Matrix out{to + column / Width * Width * words_ + column % Width, Width};
      const MatrixOf<T> in = from_.from_column(column).transposed();
      for (int64_t word = 0; word < words; word += 4) {
        __builtin_prefetch(in.row(8 + word / 4 % 4) + word * per_word);
        transpose_four(out.from_row(word), in.from_column(word * per_word));
      }
    }
    return words;
  }

  void copy_row(float* to, const T* from) const {
    if constexpr (per_word == 1) {
      std::memcpy(to, from, Width * sizeof(float));
    } else if constexpr (Width == 6) {
      // NOLINTNEXTLINE(modernize-use-using): Clang ignores the alignment of an alias.
      typedef uint16_t Four __attribute__((vector_size(8), aligned(2), may_alias));
      for (const int first : {0, 2}) {
        const auto words = __builtin_shufflevector(
            *reinterpret_cast<const Four*>(from + first),
            *reinterpret_cast<const Four*>(from + from_.row_step + first), 0, 4, 1, 5, 2, 6, 3, 7);
        std::memcpy(to + first, &words, sizeof(words));
      }
    } else {
      using Half = uint16_t __attribute__((may_alias));
      using Word = uint32_t __attribute__((may_alias));
      const auto* first = reinterpret_cast<const Half*>(from);
      const auto* second = reinterpret_cast<const Half*>(from + from_.row_step);
#pragma omp simd
      for (int i = 0; i < Width; ++i) {
        reinterpret_cast<Word*>(to)[i] = first[i] | uint32_t{second[i]} << 16U;
      }
    }
  }

  MatrixOf<T> from_;
  int64_t depth_;
  int64_t words_;
};

#if defined(__x86_64__)
/// These stay out of line, so that a profile shows packing apart from the arithmetic.
template <int Lanes, class AnyPacker>
  requires(Lanes == 16)
[[BRAID_AVX512, gnu::flatten, gnu::noinline]] void pack(AnyPacker packer, float* to, int64_t columns) {
  packer.pack(to, columns);
}

template <int Lanes, class AnyPacker>
  requires(Lanes == 8)
[[BRAID_AVX2, gnu::flatten, gnu::noinline]] void pack(AnyPacker packer, float* to, int64_t columns) {
  packer.pack(to, columns);
}
#endif

}  // namespace braid::kernels::cpu
