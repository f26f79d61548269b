// Helpers for implementing layers. A model needs none of them.
#pragma once

#include "kernels/kernels.h"
#include "parallel/comm/communicator.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/cost_tracer.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/nn/parameters.h"

namespace braid {

/// An input as the kernels take it: outside the graph, and contiguous.
inline at::Tensor operand(const at::Tensor& x) { return x.defined() ? untracked(x).contiguous() : x; }

inline kernels::DropoutMask dropout_mask(double rate, const std::string& site, const Context& context) {
  kernels::DropoutMask mask{.rate = context.training ? rate : 0,
                            .key = context.step_key.with(site),
                            .first_sample = context.first_sample};
  if (const PackedRow* row = context.packed_row(); row != nullptr && context.trace == nullptr) {
    mask.origins = row->origins.const_data_ptr<int32_t>();
    mask.origin_count = row->origins.size(0);
  }
  return mask;
}

/// The result of `compute`, which is cached under `name` if there is a cache.
inline at::Tensor constant(const std::string& name, const std::function<at::Tensor()>& compute,
                           Values* cache) {
  if (cache == nullptr) {
    return compute();
  }
  at::Tensor& cached = (*cache)[name];
  if (!cached.defined()) {
    cached = compute();
  }
  return cached;
}

/// A host tensor on `device`. Any other copy would make the host wait for a GPU.
inline at::Tensor to_device(const at::Tensor& x, at::Device device) {
  return device.is_cpu() ? x : x.pin_memory().to(device, x.scalar_type(), /*non_blocking=*/true);
}

/// Starts an all-reduce of `partial` over the tensor group.
inline parallel::Work sum_over_tensor_group(const at::Tensor& partial, const Context& context) {
  return context.tensor_group != nullptr ? context.tensor_group->all_reduce(partial) : parallel::Work();
}

}  // namespace braid
