#include "kernels/cpu/decoding.h"

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/device.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// `weight` is [outputs, inputs], with contiguous rows.
void multiply_one_row(const Tensor& out, const Tensor& x, const Tensor& weight,
                      const MatmulOptions& options) {
  const int64_t inputs = weight.size(1);
  const int64_t stride = weight.stride(0);
  const auto* input = x.const_data_ptr<float>();
  const auto* weights = weight.const_data_ptr<float>();
  const float* bias = options.bias.defined() ? options.bias.const_data_ptr<float>() : nullptr;
  auto* output = out.data_ptr<float>();
  cpu::for_rows(weight, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* own = weights + row * stride;
      const float sum =
          cpu::sum_over(target, inputs, [=](auto at) { return load(own, at) * load(input, at); });
      output[row] = sum + (bias != nullptr ? bias[row] : 0) + (options.accumulate ? output[row] : 0);
    }
  });
}

// The operations that it leaves to LibTorch are too small on one row for their speed to matter.
class DecodingKernels final : public Kernels {
 public:
  void matmul(const Tensor& out, const Tensor& a, const Tensor& b,
              const MatmulOptions& options) const override {
    if (a.size(0) == 1 && a.is_contiguous() && out.is_contiguous() && b.stride(0) == 1) {
      multiply_one_row(out, a, b.t(), options);
    } else {
      tuned_.matmul(out, a, b, options);
    }
  }

 private:
  CpuKernels tuned_;
};

}  // namespace

const Kernels& cpu_decoding_kernels(Precision precision) {
  static const DecodingKernels decoding;
  return precision == Precision::fp32 ? decoding : cpu_device().kernels(precision);
}

}  // namespace braid::kernels
