// The CUDA kernels, as plain functions on pointers. nvcc compiles them without LibTorch's headers, in
// seconds. Each queues its work on `stream`. kernels/kernels.h says what they compute.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/arithmetic.h"
#include "kernels/dropout.h"
#include "support/precision.h"

namespace braid::kernels::cuda {

/// Rows on the GPU. `data` is null for an operand that is left out.
struct Matrix {
  void* data = nullptr;
  Precision type = Precision::fp32;
  int64_t rows = 0;
  int64_t width = 0;
  /// Only the loss and `sum_columns` take more than `width`. They may overwrite the padding.
  int64_t stride = 0;
};

void gelu(Matrix y, Matrix x, GeluForm form, cudaStream_t stream);
void gelu_backward(Matrix dx, Matrix dy, Matrix x, GeluForm form, cudaStream_t stream);
void glu(Matrix y, Matrix x, Gate gate, cudaStream_t stream);
void glu_backward(Matrix dx, Matrix dy, Matrix x, Gate gate, cudaStream_t stream);

/// Rows go by sample, then head, then position.
struct MaskedRows {
  DropoutMask mask;
  int64_t heads = 1;
  int64_t positions = 1;
};

/// Without `x`, it gives the mask's factors.
void dropout(Matrix y, Matrix x, Matrix residual, const MaskedRows& rows, cudaStream_t stream);

/// Applies rotary embeddings (RoPE) to the first `heads` heads of each row. `cosines` and `sines` have a row
/// for each position.
void rotate(Matrix qkv, int64_t heads, int64_t head_size, Matrix cosines, Matrix sines, cudaStream_t stream);

/// Given `sum`, it first computes that as `dropout` would, and normalises it in place of `x`.
struct NormInput {
  Matrix x;
  Matrix residual;
  Matrix sum;
  MaskedRows rows;
};

void norm(Matrix y, const NormInput& input, Matrix weight, Matrix bias, const NormOptions& options,
          cudaStream_t stream);

// Column sums take two steps. A kernel sums one part of the rows into each row of the fp32 `parts`, and
// `add_parts` adds those up. Atomic additions would come in any order, and the copies of a weight on tensor
// ranks would drift apart.

/// How many parts it takes to keep the GPU busy.
int64_t column_parts(Matrix terms);
void sum_columns(Matrix parts, Matrix terms, cudaStream_t stream);
/// Sums the columns of `dx` as it computes that.
void gelu_backward_with_sums(Matrix dx, Matrix parts, Matrix dy, Matrix x, GeluForm form,
                             cudaStream_t stream);

int64_t norm_parts(Matrix x);
/// A row of `parts` has the weight's sums, and then the bias's.
void norm_backward(Matrix dx, Matrix parts, Matrix dy, Matrix x, Matrix weight, Matrix residual,
                   const NormOptions& options, cudaStream_t stream);

/// The first `heads` heads of a row take the query's weight, the next `kv_heads` the key's, and the rest
/// none.
struct HeadWeights {
  Matrix query;
  Matrix key;
  int64_t heads = 0;
  int64_t kv_heads = 0;
};

void norm_heads(Matrix y, Matrix qkv, const HeadWeights& weights, const NormOptions& options,
                cudaStream_t stream);
int64_t head_norm_parts(Matrix qkv, const HeadWeights& weights);
/// A row of `parts` has the sums of the query's weight, and then the key's. They must start as zeros.
void norm_heads_backward(Matrix dx, Matrix parts, Matrix dy, Matrix qkv, const HeadWeights& weights,
                         const NormOptions& options, cudaStream_t stream);

/// Adds the first columns of `parts` to `sums`, and the next to `more_sums`.
void add_parts(Matrix sums, Matrix more_sums, Matrix parts, cudaStream_t stream);

void cap_logits(Matrix logits, SoftCap cap, cudaStream_t stream);
void loss_terms(float* terms, Matrix logits, const int64_t* targets, cudaStream_t stream);
void loss_backward(Matrix logits, const int64_t* targets, const float* log_sums, const double* scale,
                   SoftCap cap, cudaStream_t stream);
void loss_and_gradient(float* losses, Matrix logits, const int64_t* targets, const double* scale, SoftCap cap,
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

}  // namespace braid::kernels::cuda
