// Memory estimates for the GPU kernels.
#pragma once

#include "kernels/kernels.h"
#include "support/range.h"

namespace braid::kernels {

/// Which implementation the GPU kernels choose for a shape, and the memory that they then need. It uses
/// nothing of CUDA, so any build can plan for GPUs.
class GpuFootprint : public Kernels {
 public:
  /// The fast kernels for narrow types need every stored row to be a multiple of this long. Logits are kept
  /// so, and tensor ranks divide features so. For any other odd size, a large product copies its operands.
  static constexpr int64_t granule = 8;

  explicit GpuFootprint(bool has_flash_attention) : has_flash_attention_(has_flash_attention) {}

  /// Rows of 16-bit logits then start on lines of the cache, which the largest products of a step read.
  int64_t logits_stride(int64_t classes) const override { return round_up(classes, 8 * granule); }
  int64_t temporaries() const override { return 0; }
  int64_t linear_scratch_bytes(const at::Tensor& x, int64_t outputs) const override;
  AttentionBytes attention_bytes(const at::Tensor& qkv, const AttentionOptions& options) const override;

 protected:
  static bool repays_alignment(const at::Tensor& operand, int64_t m, int64_t k, int64_t n);
  static bool is_fused(const at::Tensor& qkv, const AttentionOptions& options);
  /// Whether flash attention can take a fused call. Otherwise the memory-efficient kernel does.
  bool suits_flash(const at::Tensor& qkv, const AttentionOptions& options) const;
  /// Whether a call's packed sequences go to the kernels by length, as only flash attention takes them at
  /// once.
  bool divides_by_length(const at::Tensor& qkv, const AttentionOptions& options) const {
    return options.sequences != nullptr && !(is_fused(qkv, options) && suits_flash(qkv, options));
  }

 private:
  bool has_flash_attention_;
};

}  // namespace braid::kernels
