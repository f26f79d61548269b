#include "kernels/cuda/footprint.h"

#include "kernels/heads.h"
#include "support/range.h"

namespace braid {
namespace {

using at::Tensor;

bool is_narrow(const Tensor& x) { return x.element_size() == 2; }

}  // namespace

// The fused kernels take only heads of whole 16-byte runs, and draw a dropout mask of their own. fp32 is for
// those who want the exact result, so it keeps the keyed mask.
bool GpuFootprint::is_fused(const Tensor& qkv, const AttentionOptions& options) {
  return options.head_size % 8 == 0 && (options.dropout.rate == 0 || is_narrow(qkv));
}

// Only flash attention lets query heads share keys. Asked to elsewhere, LibTorch would store every score.
bool GpuFootprint::shares_keys(const Tensor& qkv, const AttentionOptions& options) const {
  return options.heads == options.kv_heads ||
         (has_flash_attention_ && is_narrow(qkv) && options.head_size <= 128 && !has_offsets(qkv, options));
}

AttentionBytes GpuFootprint::attention_bytes(const Tensor& qkv, const AttentionOptions& options) const {
  if (!is_fused(qkv, options)) return Kernels::attention_bytes(qkv, options);
  const int64_t rows = qkv.size(0) * options.heads * qkv.size(1);
  const int64_t queries = rows * options.head_size;
  const auto wide = static_cast<int64_t>(sizeof(float));
  // Offsets by position are stored whole, and a bias's gradient comes for each sample.
  const int64_t scores = rows * options.keys(qkv);
  const int64_t offsets = options.bias.defined()
                              ? (options.key_counts.defined() ? scores : scores / qkv.size(0))
                          : options.causal && has_offsets(qkv, options) ? qkv.size(1) * qkv.size(1)
                                                                        : 0;
  const int64_t copies = shares_keys(qkv, options) ? 0 : 2 * queries;
  // It saves each row's log-sum-exp. Backward sums the queries' gradient in fp32, and gives three gradients
  // for each query head before they are joined.
  return {
      .saved = rows * wide + (copies + offsets) * qkv.element_size(),
      .scratch = queries * (wide + 4 * qkv.element_size()) + (options.bias.defined() ? scores * wide : 0)};
}

bool GpuFootprint::repays_padding(const Tensor& operand, int64_t m, int64_t k, int64_t n) {
  return operand.element_size() == 2 && std::min({m, k, n}) >= 256;
}

int64_t GpuFootprint::linear_scratch_bytes(const Tensor& x, int64_t outputs) const {
  const int64_t inputs = x.size(-1);
  const int64_t rows = x.numel() / inputs;
  const auto copied = [](int64_t width) { return width % granule == 0 ? 0 : round_up(width, granule); };
  if (!repays_padding(x, rows, inputs, outputs) || copied(inputs) + copied(outputs) == 0) return 0;
  return rows * (copied(inputs) + copied(outputs)) * x.element_size() +
         round_up(inputs, granule) * round_up(outputs, granule) * static_cast<int64_t>(sizeof(float));
}

}  // namespace braid
