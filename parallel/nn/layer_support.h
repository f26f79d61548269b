// Helpers for implementing layers. A model needs none of them.
#pragma once

#include "kernels/kernels.h"
#include "parallel/comm/communicator.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/cost_tracer.h"
#include "parallel/nn/parameters.h"

namespace braid {

/// An input as the kernels take it: outside the graph, and contiguous.
inline at::Tensor operand(const at::Tensor& x) { return x.defined() ? untracked(x).contiguous() : x; }

inline kernels::DropoutMask dropout_mask(double rate, const std::string& site, const Context& context) {
  return {.rate = context.training ? rate : 0,
          .key = context.step_key.with(site),
          .first_sample = context.first_sample};
}

/// The result of `compute`, which is cached under `name` if the context caches constants.
inline at::Tensor constant(const std::string& name, const std::function<at::Tensor()>& compute,
                           const Context& context) {
  if (context.constants == nullptr) {
    return compute();
  }
  at::Tensor& cached = (*context.constants)[name];
  if (!cached.defined()) {
    cached = compute();
  }
  return cached;
}

/// Starts an all-reduce of `partial` over the tensor group.
inline parallel::Work sum_over_tensor_group(const at::Tensor& partial, const Context& context) {
  return context.tensor_group != nullptr ? context.tensor_group->all_reduce(partial) : parallel::Work();
}

}  // namespace braid
