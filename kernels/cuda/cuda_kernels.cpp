// Gives each CUDA kernel its tensors' memory, and allocates what it makes.
#include "kernels/cuda/cuda_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/cuda/launchers.h"
#include "kernels/cuda/libtorch.h"

namespace braid {
namespace {

using at::Tensor;
using cuda::compute_stream;

cuda::Matrix rows_of(const Tensor& x) {
  if (!x.defined()) return {};
  const at::ScalarType type = x.scalar_type();
  TORCH_CHECK(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
              "the CUDA kernels take fp32, bf16 or fp16");
  TORCH_CHECK(x.is_contiguous() && !x.is_cpu(), "the CUDA kernels take contiguous tensors on the GPU");
  return {x.data_ptr(),
          type == at::kFloat  ? Precision::fp32
          : type == at::kHalf ? Precision::fp16
                              : Precision::bf16,
          x.numel() / x.size(-1), x.size(-1)};
}

Tensor floats_beside(const Tensor& x, at::IntArrayRef shape) {
  return at::empty(shape, x.options().dtype(at::kFloat));
}

// Atomic additions would come in any order, and the copies of a weight on tensor ranks would drift apart.
void add_in_order(const Tensor& sums, const Tensor& terms, const Tensor& x, const RowStatistics* statistics) {
  const int64_t parts = cuda::column_parts(rows_of(terms));
  const Tensor partial = parts == 1 ? sums : floats_beside(sums, {parts, terms.size(-1)});
  cuda::sum_columns(rows_of(partial), parts == 1, rows_of(terms), rows_of(x), statistics, compute_stream());
  if (parts > 1) cuda::sum_columns(rows_of(sums), true, rows_of(partial), {}, nullptr, compute_stream());
}

}  // namespace

void CudaKernels::add_column_sums(const Tensor& sums, const Tensor& x) const {
  add_in_order(sums, x, {}, nullptr);
}

Tensor CudaKernels::norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                         const NormOptions& options) const {
  Tensor y = at::empty_like(x);
  cuda::norm(rows_of(y), rows_of(x), rows_of(weight), rows_of(bias), options, compute_stream());
  return y;
}

Tensor CudaKernels::norm_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                  const Tensor& weight_gradient, const Tensor& bias_gradient,
                                  const NormOptions& options) const {
  Tensor dx = at::empty_like(x);
  const Tensor by_row = floats_beside(x, {rows_of(x).rows, sizeof(RowStatistics) / sizeof(float)});
  auto* statistics = static_cast<RowStatistics*>(by_row.data_ptr());
  cuda::norm_backward(rows_of(dx), statistics, rows_of(dy), rows_of(x), rows_of(weight), options,
                      compute_stream());
  add_in_order(weight_gradient, dy, x, statistics);
  if (bias_gradient.defined()) add_column_sums(bias_gradient, dy);
  return dx;
}

Tensor CudaKernels::gelu(const Tensor& x) const {
  Tensor y = at::empty_like(x);
  cuda::gelu(rows_of(y.view(-1)), rows_of(x.view(-1)), compute_stream());
  return y;
}

Tensor CudaKernels::gelu_backward(const Tensor& dy, const Tensor& x) const {
  Tensor dx = at::empty_like(x);
  cuda::gelu_backward(rows_of(dx.view(-1)), rows_of(dy.view(-1)), rows_of(x.view(-1)), compute_stream());
  return dx;
}

Tensor CudaKernels::swiglu(const Tensor& x) const {
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() /= 2;
  Tensor y = at::empty(shape, x.options());
  cuda::swiglu(rows_of(y), rows_of(x), compute_stream());
  return y;
}

Tensor CudaKernels::swiglu_backward(const Tensor& dy, const Tensor& x) const {
  Tensor dx = at::empty_like(x);
  cuda::swiglu_backward(rows_of(dx), rows_of(dy), rows_of(x), compute_stream());
  return dx;
}

Tensor CudaKernels::dropout(const Tensor& x, const DropoutMask& mask, const Tensor& residual) const {
  if (mask.rate == 0) return residual.defined() ? x.add(residual) : x.clone();
  Tensor y = at::empty_like(x);
  cuda::dropout(rows_of(y), rows_of(x), rows_of(residual), {mask, 1, x.size(1)}, compute_stream());
  return y;
}

Tensor CudaKernels::dropout_factors(const DropoutMask& mask, const Tensor& like) const {
  if (mask.rate == 0) return Kernels::dropout_factors(mask, like);
  Tensor factors = at::empty(like.sizes(), like.options());
  cuda::dropout(rows_of(factors), {}, {}, {mask, like.size(1), like.size(2)}, compute_stream());
  return factors;
}

void CudaKernels::rotate(const Tensor& qkv, const Tensor& cosines, const Tensor& sines,
                         const AttentionOptions& options) const {
  cuda::rotate(rows_of(qkv), options.heads + options.kv_heads, rows_of(cosines), rows_of(sines),
               compute_stream());
}

Tensor CudaKernels::loss_terms(const Tensor& logits, const Tensor& targets) const {
  Tensor terms = floats_beside(logits, {2, logits.size(0)});
  cuda::loss_terms(terms.data_ptr<float>(), rows_of(logits), targets.const_data_ptr<int64_t>(),
                   compute_stream());
  return terms;
}

void CudaKernels::loss_backward(const Tensor& logits, const Tensor& targets, const Tensor& log_sums,
                                const Tensor& scale) const {
  cuda::loss_backward(rows_of(logits), targets.const_data_ptr<int64_t>(), log_sums.const_data_ptr<float>(),
                      scale.const_data_ptr<double>(), compute_stream());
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

}  // namespace braid
