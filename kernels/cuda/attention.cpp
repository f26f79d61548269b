// Attention by LibTorch's fused kernels. It chooses among them: flash or cuDNN attention for narrow types on
// Ampere and later, and its memory-efficient kernel otherwise.
#include <ATen/Context.h>

#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <mutex>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/heads.h"

namespace braid {
namespace {

using at::Tensor;

// Seeding LibTorch's generator from the mask's key makes a recompute, and a resume under the same plan, draw
// the same mask. Ranks that are threads share that generator.
std::unique_lock<std::mutex> seed_for(const DropoutMask& mask, at::Device device) {
  static std::mutex generator_in_use;
  if (mask.rate == 0) return {};
  std::unique_lock lock(generator_in_use);
  // Some of cuDNN's kernels round the rate to a sixteenth, where flash attention's round it to a 256th.
  at::globalContext().setSDPUseCuDNN(false);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  generator.set_current_seed(mask.key.with(mask.first_sample).with(mask.first_head).bits());
  return lock;
}

}  // namespace

Attention CudaKernels::attention(const Tensor& qkv, const AttentionOptions& options) const {
  if (!is_fused(qkv, options)) return Kernels::attention(qkv, options);

  // Even where no backward will follow: the choice of kernel, and so the mask, may depend on it.
  const c10::AutoGradMode recording(true);
  std::vector<Tensor> parts = attention_parts(qkv, options);
  if (options.bias.defined()) parts.push_back(options.bias);
  for (Tensor& part : parts) part = part.variable_data().requires_grad_();
  std::optional<Tensor> offsets;
  if (has_offsets(qkv, options)) {
    AttentionOptions tracked = options;
    if (options.bias.defined()) tracked.bias = parts.back();
    offsets = score_offsets(qkv, tracked, qkv.scalar_type());
  }
  const auto for_each_query_head = [&](const Tensor& x) {
    return shares_keys(qkv, options) ? x : x.repeat_interleave(options.heads / options.kv_heads, 1);
  };
  const Tensor keys = for_each_query_head(parts[1]);
  const auto seeded = seed_for(options.dropout, qkv.device());
  const Tensor y = at::scaled_dot_product_attention(parts[0], keys, for_each_query_head(parts[2]), offsets,
                                                    options.dropout.rate,
                                                    /*is_causal=*/options.causal && !offsets, options.scale(),
                                                    /*enable_gqa=*/keys.size(1) != options.heads);

  return {join_heads(y.variable_data()).contiguous(), [=](const Tensor& dy) {
            const std::vector<Tensor> all =
                torch::autograd::grad({y}, parts, {split_heads(dy, options.head_size)});
            AttentionGradients gradients = join_gradients(all, options);
            if (options.bias.defined()) gradients.bias = all.back();
            return gradients;
          }};
}

}  // namespace braid
