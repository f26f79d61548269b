// Gives each CUDA kernel its tensors' memory, and allocates its outputs.
#include "kernels/cuda/cuda_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/cuda/launchers.h"
#include "kernels/cuda/libtorch.h"

namespace braid::kernels {
namespace {

using at::Tensor;
using cuda::compute_stream;

// The rows of a matrix may be padded, as those of logits are.
cuda::Matrix padded_rows_of(const Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  TORCH_CHECK(!x.is_cpu() && (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf),
              "the CUDA kernels take fp32, bf16 or fp16 on the GPU");
  const int64_t width = x.size(-1);
  const int64_t rows = x.numel() / width;
  const int64_t stride = x.is_contiguous() ? width : x.stride(0);
  TORCH_CHECK(
      x.is_contiguous() || (x.dim() == 2 && x.stride(1) == 1 &&
                            (x.storage_offset() + rows * stride) * x.itemsize() <= x.storage().nbytes()),
      "the CUDA kernels take rows that are evenly spaced, and padded alike");
  const Precision precision = type == at::kFloat  ? Precision::fp32
                              : type == at::kHalf ? Precision::fp16
                                                  : Precision::bf16;
  return {x.data_ptr(), precision, rows, width, stride};
}

cuda::Matrix rows_of(const Tensor& x) {
  if (!x.defined()) {
    return {};
  }
  TORCH_CHECK(x.is_contiguous(), "this CUDA kernel takes contiguous tensors");
  return padded_rows_of(x);
}

Tensor floats_beside(const Tensor& x, at::IntArrayRef shape) {
  return at::empty(shape, x.options().dtype(at::kFloat));
}

Tensor parts_for_columns_of(const Tensor& x) {
  return floats_beside(x, {cuda::column_parts(padded_rows_of(x)), x.size(-1)});
}

cuda::HeadWeights head_weights_of(const HeadNormOptions& options) {
  return {.query = rows_of(options.query_weight),
          .key = rows_of(options.key_weight),
          .heads = options.heads,
          .kv_heads = options.kv_heads};
}

}  // namespace

void CudaKernels::add_column_sums(const Tensor& sums, const Tensor& x) const {
  const Tensor parts = parts_for_columns_of(x);
  cuda::sum_columns(rows_of(parts), padded_rows_of(x), compute_stream());
  cuda::add_parts(rows_of(sums), {}, rows_of(parts), compute_stream());
}

Tensor CudaKernels::norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                         const NormOptions& options) const {
  Tensor y = at::empty_like(x);
  cuda::norm(rows_of(y), {.x = rows_of(x)}, rows_of(weight), rows_of(bias), options, compute_stream());
  return y;
}

NormedSum CudaKernels::add_and_norm(const Tensor& x, const DropoutMask& mask, const Tensor& residual,
                                    const Tensor& weight, const Tensor& bias,
                                    const NormOptions& options) const {
  NormedSum made{at::empty_like(x), at::empty_like(x)};
  const cuda::NormInput input{
      .x = rows_of(x), .residual = rows_of(residual), .sum = rows_of(made.sum), .rows = {mask, 1, x.size(1)}};
  cuda::norm(rows_of(made.normed), input, rows_of(weight), rows_of(bias), options, compute_stream());
  return made;
}

Tensor CudaKernels::norm_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                  const Tensor& weight_gradient, const Tensor& bias_gradient,
                                  const Tensor& residual, const NormOptions& options) const {
  Tensor dx = at::empty_like(x);
  const Tensor parts = floats_beside(x, {cuda::norm_parts(rows_of(x)), 2 * x.size(-1)});
  cuda::norm_backward(rows_of(dx), rows_of(parts), rows_of(dy), rows_of(x), rows_of(weight),
                      rows_of(residual), options, compute_stream());
  cuda::add_parts(rows_of(weight_gradient), rows_of(bias_gradient), rows_of(parts), compute_stream());
  return dx;
}

Tensor CudaKernels::norm_heads(const Tensor& qkv, const HeadNormOptions& options) const {
  Tensor y = at::empty_like(qkv);
  cuda::norm_heads(rows_of(y), rows_of(qkv), head_weights_of(options), options.norm, compute_stream());
  return y;
}

Tensor CudaKernels::norm_heads_backward(const Tensor& dy, const Tensor& qkv, const Tensor& weight_gradients,
                                        const HeadNormOptions& options) const {
  const cuda::HeadWeights weights = head_weights_of(options);
  Tensor dx = at::empty_like(qkv);
  const Tensor parts =
      floats_beside(qkv, {cuda::head_norm_parts(rows_of(qkv), weights), weight_gradients.numel()}).zero_();
  cuda::norm_heads_backward(rows_of(dx), rows_of(parts), rows_of(dy), rows_of(qkv), weights, options.norm,
                            compute_stream());
  cuda::add_parts(rows_of(weight_gradients.view(-1)), {}, rows_of(parts), compute_stream());
  return dx;
}

Tensor CudaKernels::gelu(const Tensor& x, GeluForm form) const {
  Tensor y = at::empty_like(x);
  cuda::gelu(rows_of(y.view(-1)), rows_of(x.view(-1)), form, compute_stream());
  return y;
}

Tensor CudaKernels::gelu_backward(const Tensor& dy, const Tensor& x, const Tensor& bias_gradient,
                                  GeluForm form) const {
  Tensor dx = at::empty_like(x);
  if (!bias_gradient.defined()) {
    cuda::gelu_backward(rows_of(dx.view(-1)), rows_of(dy.view(-1)), rows_of(x.view(-1)), form,
                        compute_stream());
    return dx;
  }
  const Tensor parts = parts_for_columns_of(x);
  cuda::gelu_backward_with_sums(rows_of(dx), rows_of(parts), rows_of(dy), rows_of(x), form, compute_stream());
  cuda::add_parts(rows_of(bias_gradient), {}, rows_of(parts), compute_stream());
  return dx;
}

Tensor CudaKernels::glu(const Tensor& x, Gate gate) const {
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() /= 2;
  Tensor y = at::empty(shape, x.options());
  cuda::glu(rows_of(y), rows_of(x), gate, compute_stream());
  return y;
}

Tensor CudaKernels::glu_backward(const Tensor& dy, const Tensor& x, Gate gate) const {
  Tensor dx = at::empty_like(x);
  cuda::glu_backward(rows_of(dx), rows_of(dy), rows_of(x), gate, compute_stream());
  return dx;
}

Tensor CudaKernels::dropout(const Tensor& x, const DropoutMask& mask, const Tensor& residual) const {
  if (mask.rate == 0) {
    return residual.defined() ? x.add(residual) : x.clone();
  }
  Tensor y = at::empty_like(x);
  cuda::dropout(rows_of(y), rows_of(x), rows_of(residual), {mask, 1, x.size(1)}, compute_stream());
  return y;
}

Tensor CudaKernels::dropout_factors(const DropoutMask& mask, const Tensor& like) const {
  if (mask.rate == 0) {
    return Kernels::dropout_factors(mask, like);
  }
  Tensor factors = at::empty(like.sizes(), like.options());
  cuda::dropout(rows_of(factors), {}, {}, {mask, like.size(1), like.size(2)}, compute_stream());
  return factors;
}

void CudaKernels::rotate(const Tensor& qkv, const Tensor& cosines, const Tensor& sines,
                         const AttentionOptions& options) const {
  cuda::rotate(rows_of(qkv), options.heads + options.kv_heads, options.head_size, rows_of(cosines),
               rows_of(sines), compute_stream());
}

void CudaKernels::cap_logits(const Tensor& logits, double cap) const {
  cuda::cap_logits(padded_rows_of(logits), SoftCap(cap), compute_stream());
}

Tensor CudaKernels::loss_terms(const Tensor& logits, const Tensor& targets) const {
  Tensor terms = floats_beside(logits, {2, logits.size(0)});
  cuda::loss_terms(terms.data_ptr<float>(), padded_rows_of(logits), targets.const_data_ptr<int64_t>(),
                   compute_stream());
  return terms;
}

void CudaKernels::loss_backward(const Tensor& logits, const Tensor& targets, const Tensor& log_sums,
                                const Tensor& scale, double cap) const {
  cuda::loss_backward(padded_rows_of(logits), targets.const_data_ptr<int64_t>(),
                      log_sums.const_data_ptr<float>(), scale.const_data_ptr<double>(), SoftCap(cap),
                      compute_stream());
}

Tensor CudaKernels::loss_and_gradient(const Tensor& logits, const Tensor& targets, const Tensor& scale,
                                      double cap) const {
  Tensor losses = floats_beside(logits, {logits.size(0)});
  cuda::loss_and_gradient(losses.data_ptr<float>(), padded_rows_of(logits), targets.const_data_ptr<int64_t>(),
                          scale.const_data_ptr<double>(), SoftCap(cap), compute_stream());
  return losses;
}

void CudaKernels::add_squares(const Tensor& sum, const Tensor& x) const {
  cuda::add_squares(sum.data_ptr<double>(), rows_of(x.view(-1)), compute_stream());
}

void CudaKernels::update(const UpdateTarget& target, const UpdateRule<double>& rule) const {
  const auto moment = [&](size_t index) {
    return index < target.moments.size() ? rows_of(target.moments[index]) : cuda::Matrix();
  };
  cuda::update(
      {rows_of(target.master), rows_of(target.gradient), moment(0), moment(1), rows_of(target.working)},
      narrowed(rule), compute_stream());
}

}  // namespace braid::kernels
