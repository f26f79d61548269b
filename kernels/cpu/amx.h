// Products of bf16 tiles on Intel's AMX. They take the same words as `PairMultiplier` does.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/matrix.h"

namespace braid::kernels::cpu {

/// Each of the eight tile registers is set to 16 rows of this many words.
inline constexpr int64_t amx_side = 16;

struct Amx;

#if defined(__x86_64__)
/// The instructions. GCC's intrinsics do not tell the compiler that they read memory.
struct Amx {
  /// It holds for this thread until `release`. oneDNN changes it.
  static void configure() {
    struct alignas(64) Config {
      uint8_t palette = 1;
      std::array<uint8_t, 15> reserved{};
      std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config config;
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  static void load(Matrix from) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from.data), "r"(4 * from.row_step), "i"(Tile)
                 : "memory");
  }
  template <int Tile>
  static void store(Matrix to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to.data), "r"(4 * to.row_step), "i"(Tile)
                 : "memory");
  }
  template <int Sums, int Left, int Right>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
};
#endif

/// `tile_product`, for a depth that is a multiple of `amx_side`.
template <class Tiles, bool Accumulate>
void amx_product(Matrix c, Matrix a, Matrix b, Extent extent) {
  constexpr int64_t side = amx_side;
  // A tile's rows must be contiguous, so those of a transposed view are turned first.
  alignas(64) std::array<float, 2 * side * side> turned;
  const auto by_rows = [&](Matrix part) {
    if (part.column_step == 1) {
      return part;
    }
    const Matrix rows{turned.data(), side};
    for (int64_t row = 0; row < 2 * side; row += 4) {
      for (int64_t word = 0; word < side; word += 4) {
        transpose_four(rows.from_row(row).from_column(word),
                       part.transposed().from_row(word).from_column(row));
      }
    }
    return rows;
  };
  for (int64_t row = 0; row < extent.rows; row += 2 * side) {
    for (int64_t column = 0; column < extent.columns; column += 2 * side) {
      const auto for_each_quarter = [&](const auto& body) {
        const Matrix corner = c.from_row(row).from_column(column);
        body.template operator()<0>(corner);
        body.template operator()<1>(corner.from_column(side));
        body.template operator()<2>(corner.from_row(side));
        body.template operator()<3>(corner.from_row(side).from_column(side));
      };
      for_each_quarter([]<int Tile>([[maybe_unused]] Matrix sums) {
        if constexpr (Accumulate) {
          Tiles::template load<Tile>(sums);
        } else {
          Tiles::template zero<Tile>();
        }
      });
      for (int64_t word = 0; word < extent.depth; word += side) {
        const Matrix left = by_rows(a.from_row(row).from_column(word));
        const Matrix right = b.from_row(word).from_column(column);
        Tiles::template load<4>(left);
        Tiles::template load<5>(left.from_row(side));
        Tiles::template load<6>(right);
        Tiles::template load<7>(right.from_column(side));
        for_each_quarter([]<int Tile>(Matrix /*sums*/) {
          Tiles::template add_product<Tile, 4 + Tile / 2, 6 + Tile % 2>();
        });
      }
      for_each_quarter([]<int Tile>(Matrix sums) { Tiles::template store<Tile>(sums); });
    }
  }
}

}  // namespace braid::kernels::cpu
