// Transposes words in registers.
#pragma once

#include <utility>

namespace braid::kernels::cpu {

/// A square of words, with a register for each row.
template <class Multiplier>
struct Square {
  using Vector = typename Multiplier::Vector;
  static constexpr int side = Multiplier::lanes;

  void transpose() { swap_blocks<side / 2>(std::make_integer_sequence<int, side>()); }

  Vector rows[side];  // NOLINT(modernize-avoid-c-arrays): a template argument loses a vector's attributes.

 private:
  // In each square of twice `Size`, the upper right quarter changes places with the lower left.
  template <int Size, int... Lane>
  void swap_blocks(std::integer_sequence<int, Lane...> lanes) {
#pragma GCC unroll 16
    for (int row = 0; row < side; ++row) {
      if ((row & Size) == 0) {
        const Vector upper = rows[row];
        const Vector lower = rows[row + Size];
        rows[row] =
            __builtin_shufflevector(upper, lower, ((Lane & Size) == 0 ? Lane : side + Lane - Size)...);
        rows[row + Size] =
            __builtin_shufflevector(upper, lower, ((Lane & Size) == 0 ? Lane + Size : side + Lane)...);
      }
    }
    if constexpr (Size > 1) {
      swap_blocks<Size / 2>(lanes);
    }
  }
};

}  // namespace braid::kernels::cpu
