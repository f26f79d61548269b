// The CUDA kernels, as plain functions on pointers. nvcc compiles them without LibTorch's headers, in
// seconds. Each queues its work on `stream`. kernels/kernels.h says what they compute.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/arithmetic.h"
#include "kernels/dropout.h"
#include "support/precision.h"

namespace braid::cuda {

/// Contiguous rows on the GPU. `data` is null for an operand that is left out.
struct Matrix {
  void* data = nullptr;
  Precision type = Precision::fp32;
  int64_t rows = 0;
  int64_t width = 0;
};

void gelu(Matrix y, Matrix x, cudaStream_t stream);
void gelu_backward(Matrix dx, Matrix dy, Matrix x, cudaStream_t stream);
void swiglu(Matrix y, Matrix x, cudaStream_t stream);
void swiglu_backward(Matrix dx, Matrix dy, Matrix x, cudaStream_t stream);

/// Rows go by sample, then head, then position.
struct MaskedRows {
  DropoutMask mask;
  int64_t heads = 1;
  int64_t positions = 1;
};

/// Without `x`, it gives the mask's factors.
void dropout(Matrix y, Matrix x, Matrix residual, const MaskedRows& rows, cudaStream_t stream);

/// Turns the first `heads` heads of each row. `cosines` and `sines` have a row for each position.
void rotate(Matrix qkv, int64_t heads, Matrix cosines, Matrix sines, cudaStream_t stream);

void norm(Matrix y, Matrix x, Matrix weight, Matrix bias, const NormOptions& options, cudaStream_t stream);
/// Also leaves each row's statistics, for the weight's gradient.
void norm_backward(Matrix dx, RowStatistics* statistics, Matrix dy, Matrix x, Matrix weight,
                   const NormOptions& options, cudaStream_t stream);

/// How many rows of partial sums it takes to keep the GPU busy while it sums the columns of `terms`.
int64_t column_parts(Matrix terms);
/// Sums one run of the rows of `terms` into each row of the fp32 `sums`, always in the same order. Given `x`,
/// each term is first multiplied by its normalised value there.
void sum_columns(Matrix sums, bool accumulate, Matrix terms, Matrix x, const RowStatistics* statistics,
                 cudaStream_t stream);

void loss_terms(float* terms, Matrix logits, const int64_t* targets, cudaStream_t stream);
void loss_backward(Matrix logits, const int64_t* targets, const float* log_sums, const double* scale,
                   cudaStream_t stream);

struct UpdateBuffers {
  Matrix master;
  Matrix gradient;
  Matrix first;
  Matrix second;
  Matrix working;
};

void add_squares(double* sum, Matrix x, cudaStream_t stream);
void update(const UpdateBuffers& buffers, const UpdateRule<float>& rule, cudaStream_t stream);

}  // namespace braid::cuda
