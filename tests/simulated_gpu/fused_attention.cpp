// Stand-ins for LibTorch's three fused attention kernels. They refuse what those refuse or get wrong, leave
// unwritten what those do, and keep their scores off the GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <torch/library.h>

#include <ranges>

#include "simulated_gpu/machine.h"

namespace braid::simulated {
namespace {

using at::Tensor;

// A call's arguments, by name. One that its operation lacks is none.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
    const std::vector<c10::Argument>& names = operation.schema().arguments();
    std::vector<Bytes> buffers;
    for (const c10::Argument& name : std::views::reverse(names)) {
      const c10::IValue& value = values_[name.name()] = torch::jit::pop(*stack);
      if (value.isTensor() && value.toTensor().defined()) {
        buffers.push_back(bytes_of(value.toTensor()));
      }
    }
    compute_on(buffers);
  }

  c10::IValue operator[](const std::string& name) const {
    return values_.contains(name) ? values_.at(name) : c10::IValue();
  }
  Tensor tensor(const std::string& name) const {
    return (*this)[name].toOptional<Tensor>().value_or(Tensor());
  }
  int64_t integer(const std::string& name, int64_t otherwise) const {
    return (*this)[name].toOptional<int64_t>().value_or(otherwise);
  }

 private:
  std::map<std::string, c10::IValue> values_;
};

// Its tensors are on the GPU, as [samples, positions, heads, features]. Given `dy`, it is a backward pass.
struct Problem {
  Tensor q, k, v, offsets, dy;
  bool causal = false;
  int64_t window = 0;
  double scale = 1;
  double rate = 0;
  int64_t seed = 0;
  Tensor y, dq, dk, dv, doffsets;
};

Tensor host_heads(const Tensor& x) { return as_host_memory(x).to(at::kFloat).transpose(1, 2); }

void put_heads(const Tensor& x, const Tensor& heads) { as_host_memory(x).copy_(heads.transpose(1, 2)); }

void solve(const Problem& problem) {
  const int64_t group = problem.q.size(2) / problem.k.size(2);
  const Tensor q = host_heads(problem.q);
  const Tensor k = host_heads(problem.k).repeat_interleave(group, 1);
  const Tensor v = host_heads(problem.v).repeat_interleave(group, 1);
  const Tensor ahead = at::arange(k.size(2)).sub(at::arange(q.size(2)).unsqueeze(1));
  const Tensor hidden = ahead.gt(problem.causal ? 0 : INT32_MAX)
                            .logical_or(ahead.le(problem.window > 0 ? -problem.window : INT32_MIN));
  const Tensor scores = q.matmul(k.mT()).mul_(problem.scale).masked_fill_(hidden, -INFINITY);
  if (problem.offsets.defined()) {
    scores.add_(as_host_memory(problem.offsets));
  }
  const Tensor weights = scores.softmax(-1);
  const Tensor kept = at::rand(weights.sizes(), at::detail::createCPUGenerator(problem.seed))
                          .ge(problem.rate)
                          .div(1 - problem.rate);
  if (!problem.dy.defined()) {
    return put_heads(problem.y, weights.mul(kept).matmul(v));
  }

  const Tensor dy = host_heads(problem.dy);
  const Tensor dweights = dy.matmul(v.mT()).mul_(kept);
  const Tensor dscores = dweights.sub(dweights.mul(weights).sum(-1, true)).mul_(weights);
  const auto for_keys = [&](const Tensor& x) { return x.unflatten(1, {-1, group}).sum(2); };
  put_heads(problem.dq, dscores.matmul(k).mul_(problem.scale));
  put_heads(problem.dk, for_keys(dscores.mT().matmul(q).mul_(problem.scale)));
  put_heads(problem.dv, for_keys(weights.mul(kept).mT().matmul(dy)));
  if (problem.doffsets.defined()) {
    as_host_memory(problem.doffsets).copy_(dscores.masked_fill(hidden, NAN));
  }
}

// Sequences that lie end to end have no dimension for samples.
void solve_each(const Problem& all, const Tensor& query_starts, const Tensor& key_starts) {
  if (!query_starts.defined()) {
    return solve(all);
  }
  TORCH_CHECK(all.q.dim() == 3 && query_starts.scalar_type() == at::kInt &&
                  key_starts.scalar_type() == at::kInt && query_starts.is_contiguous() &&
                  key_starts.is_contiguous() && query_starts.numel() == key_starts.numel(),
              "cumulative lengths must be contiguous int32, and come with flat sequences");
  for (int64_t sequence = 0; sequence + 1 < query_starts.numel(); ++sequence) {
    const auto take = [&](const Tensor& starts, std::initializer_list<Tensor*> tensors) {
      const int* edges = starts.const_data_ptr<int>() + sequence;
      for (Tensor* x : tensors) {
        *x = x->defined() ? x->narrow(0, edges[0], edges[1] - edges[0]).unsqueeze(0) : *x;
      }
    };
    Problem one = all;
    take(query_starts, {&one.q, &one.dy, &one.y, &one.dq});
    take(key_starts, {&one.k, &one.v, &one.dk, &one.dv});
    one.seed += sequence;
    if (one.k.numel() > 0) {
      solve(one);
    }
  }
}

Problem problem_of(const Arguments& arguments, bool is_by_head) {
  const auto operand = [&](const std::string& name) {
    const Tensor x = arguments.tensor(name);
    if (!x.defined()) {
      return Tensor();
    }
    TORCH_CHECK(
        x.stride(-1) == 1 && x.size(-1) % 8 == 0 && x.stride(-2) % 8 == 0 && x.storage_offset() % 8 == 0,
        name, " is not aligned");
    return is_by_head ? x.transpose(1, 2) : x;
  };
  Problem problem{.q = operand("query"),
                  .k = operand("key"),
                  .v = operand("value"),
                  .dy = operand(arguments["grad_out"].isNone() ? "grad_out_" : "grad_out"),
                  .causal = arguments["is_causal"].toOptional<bool>().value_or(false),
                  .scale = arguments["scale"].toDouble(),
                  .rate = arguments["dropout_p"].toDouble()};
  const auto like = [](const Tensor& x) { return at::empty(x.sizes(), x.options()); };
  if (problem.dy.defined()) {
    problem.dq = like(problem.q);
    problem.dk = like(problem.k);
    problem.dv = like(problem.v);
    const Tensor state = arguments.tensor(arguments["rng_state"].isNone() ? "philox_seed" : "rng_state");
    problem.seed = state.item<int64_t>();
  } else {
    problem.y = like(problem.q);
    if (problem.rate > 0) {
      problem.seed = at::randint(INT32_MAX, {}, at::kLong).item<int64_t>();
    }
  }
  return problem;
}

Tensor log_sums_for(const Problem& problem) {
  return at::empty({problem.q.numel() / problem.q.size(-1)}, problem.q.options().dtype(at::kFloat));
}

Tensor random_state_of(const Problem& problem) { return at::empty({}, at::kLong).fill_(problem.seed); }

bool has_fast_kernels(const Tensor& q) { return q.element_size() == 2 && current_gpu().capability >= 80; }

void flash(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const Arguments arguments(operation, stack);
  Problem problem = problem_of(arguments, /*is_by_head=*/false);
  TORCH_CHECK(has_fast_kernels(problem.q) && problem.q.size(-1) <= 256, "flash attention cannot take this");
  problem.window = arguments.integer("window_size_left", -1) + 1;
  solve_each(problem, arguments.tensor("cum_seq_q"), arguments.tensor("cum_seq_k"));
  if (problem.dy.defined()) {
    return torch::jit::push(*stack, problem.dq, problem.dk, problem.dv);
  }
  torch::jit::push(*stack, problem.y, log_sums_for(problem), random_state_of(problem), Tensor(), Tensor());
}

void cudnn(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const Arguments arguments(operation, stack);
  const Problem problem = problem_of(arguments, /*is_by_head=*/true);
  TORCH_CHECK(!arguments.tensor("attn_bias").defined() && problem.rate == 0, "cuDNN may get this wrong");
  solve(problem);
  const auto by_head = [](const Tensor& x) { return x.transpose(1, 2); };
  if (problem.dy.defined()) {
    return torch::jit::push(*stack, by_head(problem.dq), by_head(problem.dk), by_head(problem.dv));
  }
  torch::jit::push(*stack, by_head(problem.y), log_sums_for(problem), Tensor(), Tensor(), problem.q.size(1),
                   problem.k.size(1), random_state_of(problem), Tensor(), Tensor());
}

void efficient(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const Arguments arguments(operation, stack);
  Problem problem = problem_of(arguments, /*is_by_head=*/false);
  const Tensor& q = problem.q;
  const Tensor& offsets = problem.offsets = arguments.tensor("bias");
  problem.causal = arguments.integer("custom_mask_type", 0) == 1;
  problem.window = arguments.integer("window_size", 0);
  TORCH_CHECK(q.size(2) == problem.k.size(2), "each query head needs keys of its own");
  const std::vector<int64_t> scores{q.size(0), q.size(2), q.size(1), problem.k.size(1)};
  TORCH_CHECK(!offsets.defined() || (offsets.sizes() == scores && offsets.scalar_type() == q.scalar_type() &&
                                     offsets.stride(3) == 1 && offsets.stride(2) % 8 == 0 &&
                                     offsets.stride(1) % 8 == 0 && offsets.stride(0) % 8 == 0),
              "the bias must have an aligned row for each query, in the queries' type");
  if (!problem.dy.defined()) {
    solve(problem);
    return torch::jit::push(*stack, problem.y, log_sums_for(problem), random_state_of(problem), Tensor(),
                            q.size(1), problem.k.size(1));
  }
  if (arguments["shared_storage_dqdkdv"].toBool()) {
    const Tensor all = at::empty({q.size(0), q.size(1), 3, q.size(2), q.size(3)}, q.options());
    problem.dq = all.select(2, 0);
    problem.dk = all.select(2, 1);
    problem.dv = all.select(2, 2);
  }
  if (arguments["bias_requires_grad"].toBool()) {
    problem.doffsets = at::empty(scores, q.options());
  }
  solve(problem);
  torch::jit::push(*stack, problem.dq, problem.dk, problem.dv, problem.doffsets);
}

void choose(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const bool is_fast = has_fast_kernels(Arguments(operation, stack).tensor("query"));
  const bool prefers_cudnn = current_gpu().capability >= 90 && current_gpu().has_new_cudnn;
  const at::SDPBackend fast =
      prefers_cudnn ? at::SDPBackend::cudnn_attention : at::SDPBackend::flash_attention;
  torch::jit::push(*stack, static_cast<int64_t>(is_fast ? fast : at::SDPBackend::efficient_attention));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using torch::CppFunction;
  library.impl("_fused_sdp_choice", CppFunction::makeFromBoxedFunction<&choose>());
  library.impl("_flash_attention_forward", CppFunction::makeFromBoxedFunction<&flash>());
  library.impl("_flash_attention_backward", CppFunction::makeFromBoxedFunction<&flash>());
  library.impl("_efficient_attention_forward", CppFunction::makeFromBoxedFunction<&efficient>());
  library.impl("_efficient_attention_backward", CppFunction::makeFromBoxedFunction<&efficient>());
  library.impl("_scaled_dot_product_cudnn_attention", CppFunction::makeFromBoxedFunction<&cudnn>());
  library.impl("_scaled_dot_product_cudnn_attention_backward", CppFunction::makeFromBoxedFunction<&cudnn>());
}

}  // namespace braid::simulated
