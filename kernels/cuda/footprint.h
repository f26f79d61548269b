#pragma once

#include "kernels/kernels.h"

namespace braid {

/// Which way the GPU kernels take for a shape, and the memory that they then need. It uses nothing of CUDA,
/// so any build can plan for GPUs.
class GpuFootprint : public Kernels {
 public:
  explicit GpuFootprint(bool has_flash_attention) : has_flash_attention_(has_flash_attention) {}

  int64_t temporaries() const override { return 0; }
  int64_t linear_scratch_bytes(const at::Tensor& x, int64_t outputs) const override;
  AttentionBytes attention_bytes(const at::Tensor& qkv, const AttentionOptions& options) const override;

 protected:
  // The fast kernels for narrow types need every stored row to be a multiple of this long. GPT-2's vocabulary
  // is not, nor is many a layer's third, and a large product repays copying its operands to make it so.
  static constexpr int64_t granule = 8;

  static bool repays_padding(const at::Tensor& operand, int64_t m, int64_t k, int64_t n);
  static bool is_fused(const at::Tensor& qkv, const AttentionOptions& options);
  bool shares_keys(const at::Tensor& qkv, const AttentionOptions& options) const;

 private:
  bool has_flash_attention_;
};

}  // namespace braid
