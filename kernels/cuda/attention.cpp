// Attention by LibTorch's three fused kernels. Each is called by name: its general operation takes windows
// and padding only as a mask of every score, and can be kept off cuDNN only for the whole process.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "kernels/attention_by_length.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/heads.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// Seeding LibTorch's generator from the mask's key makes a recompute, and a resume under the same plan, draw
// the same mask. Ranks that are threads share that generator.
std::unique_lock<std::mutex> seed_for(const DropoutMask& mask, at::Device device) {
  static std::mutex generator_in_use;
  if (mask.rate == 0) {
    return {};
  }
  std::unique_lock lock(generator_in_use);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  generator.set_current_seed(
      mask.key.with(mask.first_sample).with(mask.first_head).with(mask.first_position).bits());
  return lock;
}

std::optional<Tensor> if_defined(const Tensor& x) { return x.defined() ? std::optional(x) : std::nullopt; }

// LibTorch prefers cuDNN where it is the fastest: on Hopper and Blackwell, with a cuDNN above 9.15.0. With a
// mask it can give NaN gradients on an H100, and some of its kernels round a dropout rate to a sixteenth.
bool prefers_cudnn(const Tensor& qkv, const AttentionOptions& options) {
  if (options.sequences != nullptr || has_offsets(qkv, options) || options.dropout.rate > 0 ||
      options.head_size > 128) {
    return false;
  }
  const std::vector<Tensor> parts = attention_parts(qkv, options);
  return at::_fused_sdp_choice(parts[0], parts[1], parts[2], {}, 0, options.causal, options.scale(),
                               /*enable_gqa=*/options.heads != options.kv_heads) ==
         static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

Attention cudnn_attention(const Tensor& qkv, const AttentionOptions& options) {
  const std::vector<Tensor> parts = attention_parts(qkv, options);
  const auto made = at::_scaled_dot_product_cudnn_attention(parts[0], parts[1], parts[2], {},
                                                            /*compute_log_sumexp=*/true, 0, options.causal,
                                                            /*return_debug_mask=*/false, options.scale());
  return {join_heads(std::get<0>(made)).contiguous(), [=](const Tensor& dy) {
            const auto& [y, log_sums, query_starts, key_starts, queries, keys, seed, offset, unused] = made;
            const auto [dq, dk, dv] = at::_scaled_dot_product_cudnn_attention_backward_symint(
                split_heads(dy, options.head_size), parts[0], parts[1], parts[2], y, log_sums, seed, offset,
                /*attn_bias=*/{}, query_starts, key_starts, queries, keys, 0, options.causal,
                options.scale());
            return join_gradients({dq, dk, dv}, options);
          }};
}

// Flash attention takes sequences of unequal lengths, end to end. A padded sample is two of them: all its
// queries with its real keys, and no queries with its padding, whose gradient the kernel then sets to zero.
struct SequenceStarts {
  SequenceStarts(const Tensor& qkv, const AttentionOptions& options) {
    if (options.sequences != nullptr) {
      queries = options.sequences->device_starts;
      keys = options.key_sequences().device_starts;
    }
    if (!options.key_counts.defined()) {
      return;
    }
    const Tensor samples = at::arange(qkv.size(0) + 1, qkv.options().dtype(at::kInt));
    const Tensor counts = at::constant_pad_nd(options.key_counts.to(at::kInt), {0, 1});
    const auto interleaved = [](const Tensor& starts, const auto& lengths) {
      return at::stack({starts, starts.add(lengths)}, 1).flatten().slice(0, 0, -1);
    };
    queries = interleaved(samples.mul(qkv.size(1)), qkv.size(1));
    keys = interleaved(samples.mul(options.keys(qkv)), counts);
  }

  Tensor queries;  // Both are undefined if the samples are of one length.
  Tensor keys;
};

Attention flash_attention(const Tensor& qkv, const AttentionOptions& options) {
  const SequenceStarts starts(qkv, options);
  const auto by_position = [is_flat = starts.keys.defined()](const Tensor& heads) {
    return is_flat ? heads.transpose(1, 2).flatten(0, 1) : heads.transpose(1, 2);
  };
  std::vector<Tensor> parts = attention_parts(qkv, options);
  for (Tensor& part : parts) {
    part = by_position(part);
  }
  const int64_t queries = options.queries(qkv);
  const int64_t keys = options.keys(qkv);
  const auto before = has_window(qkv, options) ? std::optional(options.window - 1) : std::nullopt;
  const auto after = before ? std::optional<int64_t>(0) : std::nullopt;

  const auto seeded = seed_for(options.dropout, qkv.device());
  const auto made = at::_flash_attention_forward(
      parts[0], parts[1], parts[2], if_defined(starts.queries), if_defined(starts.keys), queries, keys,
      options.dropout.rate, options.causal, /*return_debug_mask=*/false, options.scale(), before, after);
  return {std::get<0>(made).reshape({qkv.size(0), qkv.size(1), -1}), [=](const Tensor& dy) {
            const auto& [y, log_sums, random_state, unused, no_mask] = made;
            const auto [dq, dk, dv] = at::_flash_attention_backward(
                dy.view(y.sizes()), parts[0], parts[1], parts[2], y, log_sums, starts.queries, starts.keys,
                queries, keys, options.dropout.rate, options.causal, random_state, unused, options.scale(),
                before, after);
            const auto by_head = [&](const Tensor& x) {
              return x.reshape({dy.size(0), -1, x.size(-2), options.head_size}).transpose(1, 2);
            };
            return join_gradients({by_head(dq), by_head(dk), by_head(dv)}, options);
          }};
}

// How the memory-efficient kernel is told what to hide. Padding is one row of offsets for each sample.
struct EfficientMask {
  EfficientMask(const Tensor& qkv, const AttentionOptions& options) {
    // It leaves a bias's gradient unwritten where it skips scores, so with a bias it must skip none.
    if (options.causal && !options.bias.defined()) {
      is_causal = 1;
      if (has_window(qkv, options)) {
        window = options.window;
      }
    } else if (has_offsets(qkv, options)) {
      constexpr int64_t row_alignment = 16;
      const int64_t keys = options.keys(qkv);
      offsets = at::constant_pad_nd(score_offsets(qkv, options, qkv.scalar_type()),
                                    {0, round_up(keys, row_alignment) - keys})
                    .slice(-1, 0, keys)
                    .expand({qkv.size(0), options.heads, qkv.size(1), keys});
    }
  }

  int64_t is_causal = 0;
  std::optional<int64_t> window;
  std::optional<Tensor> offsets;
};

Attention efficient_attention(const Tensor& qkv, const AttentionOptions& options) {
  const int64_t group = options.heads / options.kv_heads;
  std::vector<Tensor> parts = attention_parts(qkv, options);
  for (Tensor& part : parts) {
    part = part.transpose(1, 2);
    if (part.size(2) != options.heads) {
      part = part.repeat_interleave(group, 2);
    }
  }
  const EfficientMask mask(qkv, options);
  const bool writes_in_place = group == 1 && !options.memory.defined();

  const auto seeded = seed_for(options.dropout, qkv.device());
  const auto made = at::_efficient_attention_forward(
      parts[0], parts[1], parts[2], mask.offsets, {}, {}, {}, {}, options.dropout.rate, mask.is_causal,
      /*compute_log_sumexp=*/true, options.scale(), {}, mask.window);
  return {std::get<0>(made).flatten(2), [=](const Tensor& dy) {
            const auto& [y, log_sums, seed, offset, queries, keys] = made;
            const auto key_splits = mask.window ? std::optional<int64_t>(1) : std::nullopt;
            const auto [dq, dk, dv, doffsets] = at::_efficient_attention_backward(
                dy.view(y.sizes()), parts[0], parts[1], parts[2], mask.offsets, y, {}, {}, parts[0].size(1),
                parts[1].size(1), log_sums, options.dropout.rate, seed, offset, mask.is_causal,
                options.trains_bias(), options.scale(), key_splits, mask.window, writes_in_place);
            const auto for_keys = [&](const Tensor& x) {
              return (group == 1 ? x : x.unflatten(2, {-1, group}).sum(3)).transpose(1, 2);
            };
            AttentionGradients gradients =
                writes_in_place ? AttentionGradients{dq.as_strided(qkv.sizes(), qkv.strides())}
                                : join_gradients({dq.transpose(1, 2), for_keys(dk), for_keys(dv)}, options);
            if (options.trains_bias()) {
              gradients.bias = score_bias_gradient(doffsets, options);
            }
            return gradients;
          }};
}

}  // namespace

Attention CudaKernels::attention(const Tensor& qkv, const AttentionOptions& options) const {
  if (divides_by_length(qkv, options)) {
    return attention_by_length(*this, qkv, options);
  }
  if (!is_fused(qkv, options)) {
    note_back_end("plain operations, which store every score");
    return Kernels::attention(qkv, options);
  }
  if (!suits_flash(qkv, options)) {
    note_back_end("the memory-efficient kernel");
    return efficient_attention(qkv, options);
  }
  if (!prefers_cudnn(qkv, options)) {
    note_back_end("flash attention");
    return flash_attention(qkv, options);
  }
  note_back_end("cuDNN");
  return cudnn_attention(qkv, options);
}

void CudaKernels::note_back_end(const char* name) const {
  const std::scoped_lock lock(mutex_);
  back_ends_.insert(name);
}

std::vector<std::string> CudaKernels::attention_back_ends() const {
  const std::scoped_lock lock(mutex_);
  return {back_ends_.begin(), back_ends_.end()};
}

}  // namespace braid::kernels
