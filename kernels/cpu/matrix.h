// Strided views of matrices, for the CPU kernels.
#pragma once

#include <cstdint>

namespace braid::kernels::cpu {

/// A view of a matrix's elements.
template <class T>
struct MatrixOf {
  T* data = nullptr;
  int64_t row_step = 0;
  int64_t column_step = 1;

  T* row(int64_t index) const { return data + index * row_step; }
  MatrixOf from_row(int64_t index) const { return {row(index), row_step, column_step}; }
  MatrixOf from_column(int64_t index) const { return {data + index * column_step, row_step, column_step}; }
  MatrixOf transposed() const { return {data, column_step, row_step}; }
};

using Matrix = MatrixOf<float>;

/// Those of a product.
struct Extent {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

/// Transposes a square of four by four words, which are floats or pairs of narrower elements.
template <class T>
void transpose_four(Matrix to, MatrixOf<T> from) {
  // NOLINTNEXTLINE(modernize-use-using): Clang ignores the alignment of an alias.
  typedef float Four __attribute__((vector_size(16), aligned(2), may_alias));
  const auto row = [&](int i) -> Four { return *reinterpret_cast<const Four*>(from.row(i)); };
  const Four a = __builtin_shufflevector(row(0), row(1), 0, 4, 1, 5);
  const Four b = __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5);
  const Four c = __builtin_shufflevector(row(0), row(1), 2, 6, 3, 7);
  const Four d = __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7);
  *reinterpret_cast<Four*>(to.row(0)) = __builtin_shufflevector(a, b, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(to.row(1)) = __builtin_shufflevector(a, b, 2, 3, 6, 7);
  *reinterpret_cast<Four*>(to.row(2)) = __builtin_shufflevector(c, d, 0, 1, 4, 5);
  *reinterpret_cast<Four*>(to.row(3)) = __builtin_shufflevector(c, d, 2, 3, 6, 7);
}

}  // namespace braid::kernels::cpu
