#include "kernels/cuda/footprint.h"

#include "kernels/attention_by_length.h"

namespace braid::kernels {
namespace {

using at::Tensor;

bool is_narrow(const Tensor& x) { return x.element_size() == 2; }

}  // namespace

// The fused kernels take only heads of whole 16-byte runs, and draw a dropout mask of their own. fp32 is for
// those who want the exact result, so it keeps the keyed mask. None of them caps its scores.
bool GpuFootprint::is_fused(const Tensor& qkv, const AttentionOptions& options) {
  return options.head_size % 8 == 0 && (options.dropout.rate == 0 || is_narrow(qkv)) && options.soft_cap == 0;
}

// Cards with little shared memory have no backward kernel for the other large heads. A single query would
// take a path for inference.
bool GpuFootprint::suits_flash(const Tensor& qkv, const AttentionOptions& options) const {
  const bool has_kernel = options.head_size <= 192 || (options.head_size == 256 && options.dropout.rate == 0);
  return has_flash_attention_ && is_narrow(qkv) && has_kernel && !options.bias.defined() &&
         options.queries(qkv) > 1;
}

AttentionBytes GpuFootprint::attention_bytes(const Tensor& qkv, const AttentionOptions& options) const {
  if (divides_by_length(qkv, options)) {
    return attention_bytes_by_length(*this, qkv, options);
  }
  if (!is_fused(qkv, options)) {
    return Kernels::attention_bytes(qkv, options);
  }
  const int64_t rows = qkv.size(0) * options.heads * qkv.size(1);
  const int64_t queries = rows * options.head_size;
  const auto wide = static_cast<int64_t>(sizeof(float));
  // It saves each row's log-sum-exp. Backward sums the queries' gradient in fp32, and gives three gradients
  // for each query head before they are joined.
  AttentionBytes bytes{.saved = rows * wide, .scratch = queries * (wide + 4 * qkv.element_size())};
  if (suits_flash(qkv, options)) {
    // Each sequence has 128 more rows of those sums. A padded sample is two sequences, and a packed row may
    // hold many short ones.
    constexpr int64_t short_sequence = 64;
    int64_t sequences = options.key_counts.defined() ? 2 * qkv.size(0) : 0;
    if (options.sequences != nullptr) {
      sequences = std::max(options.sequences->count(), qkv.size(1) / short_sequence);
    }
    bytes.scratch += sequences * 128 * options.heads * options.head_size * wide;
    return bytes;
  }
  // The other kernel needs keys and values for each query head.
  if (options.heads != options.kv_heads) {
    bytes.saved += 2 * queries * qkv.element_size();
  }
  if (options.bias.defined()) {
    // A bias is stored for every score, and its gradient comes for each sample.
    const int64_t scores = rows * options.keys(qkv);
    bytes.saved += (options.key_counts.defined() ? scores : scores / qkv.size(0)) * qkv.element_size();
    bytes.scratch += options.trains_bias() ? scores * wide : 0;
  }
  return bytes;
}

bool GpuFootprint::repays_alignment(const Tensor& operand, int64_t m, int64_t k, int64_t n) {
  return operand.element_size() == 2 && std::min({m, k, n}) >= 256;
}

// The weight's gradient takes the most: copies of the input and of the output's gradient, and itself in fp32.
int64_t GpuFootprint::linear_scratch_bytes(const Tensor& x, int64_t outputs) const {
  const int64_t inputs = x.size(-1);
  const int64_t rows = x.numel() / inputs;
  const auto copied = [](int64_t width) { return width % granule == 0 ? 0 : round_up(width, granule); };
  if (!repays_alignment(x, rows, inputs, outputs) || copied(inputs) + copied(outputs) == 0) {
    return 0;
  }
  return rows * (copied(inputs) + copied(outputs)) * x.element_size() +
         round_up(inputs, granule) * round_up(outputs, granule) * static_cast<int64_t>(sizeof(float));
}

}  // namespace braid::kernels
