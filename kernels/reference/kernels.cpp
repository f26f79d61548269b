// Each kernel in LibTorch's plain operations. Narrow types are widened first and rounded once at the end.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>

#include "kernels/attention_by_length.h"
#include "kernels/heads.h"

namespace braid::kernels {
namespace {

using at::Tensor;

Tensor rows_of(const Tensor& x) { return x.reshape({-1, x.size(-1)}); }

Tensor inverse_rms(const Tensor& x, double epsilon) { return (x.square().mean(-1, true) + epsilon).rsqrt(); }

Tensor gain_of(const Tensor& weight, const NormOptions& options) {
  return wide(weight) + options.weight_offset;
}

// The query, key and value heads of each row, as [rows, heads, head size].
std::vector<Tensor> heads_by_row(const Tensor& qkv, const HeadNormOptions& options) {
  return rows_of(qkv)
      .unflatten(1, {-1, options.query_weight.numel()})
      .split_with_sizes({options.heads, options.kv_heads, options.kv_heads}, 1);
}

const char* approximation_of(GeluForm form) { return form == GeluForm::tanh ? "tanh" : "none"; }

Tensor gate_of(const Tensor& x, Gate gate) { return gate == Gate::silu ? at::silu(x) : at::gelu(x, "tanh"); }

// The derivative of a soft cap, where it has given `capped`.
Tensor cap_slopes(const Tensor& capped, double cap) { return capped.div(cap).square_().neg_().add_(1); }

// Attention up to the softmax, with keys and values repeated for each query head.
struct Attended {
  Attended(const Tensor& qkv, const AttentionOptions& options) {
    const std::vector<Tensor> parts = attention_parts(qkv, options);
    q = wide(parts[0]);
    k = wide(parts[1]).repeat_interleave(options.heads / options.kv_heads, 1);
    v = wide(parts[2]).repeat_interleave(options.heads / options.kv_heads, 1);
    const Tensor scores = q.matmul(k.mT()).mul_(options.scale());
    if (options.soft_cap > 0) {
      slopes = cap_slopes(scores.div_(options.soft_cap).tanh_().mul_(options.soft_cap), options.soft_cap);
    }
    weights = scores.add_(score_offsets(qkv, options, q.scalar_type())).softmax(-1);
  }

  Tensor q, k, v, weights;
  Tensor slopes;  // Of the soft cap, if there is one.
};

// For each row: its target's column, clamped into range, and whether it was in range.
std::pair<Tensor, Tensor> locate(const Tensor& targets, int64_t classes) {
  const Tensor columns = targets.clamp(0, classes - 1);
  return {columns.unsqueeze(1), columns.eq(targets).unsqueeze(1)};
}

}  // namespace

void Kernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                     const MatmulOptions& options) const {
  if (out.scalar_type() == wide_type(a)) {
    out.addmm_(wide(a), wide(b), options.accumulate ? 1 : 0);
    if (options.bias.defined()) {
      out.add_(options.bias);
    }
    return;
  }
  const Tensor sums = wide(out);
  Kernels::matmul(sums, a, b, options);
  out.copy_(sums);
}

void Kernels::add_column_sums(const Tensor& sums, const Tensor& x) const {
  sums.add_(wide(rows_of(x)).sum(0));
}

Tensor Kernels::norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const NormOptions& options) const {
  const Tensor input = wide(x);
  const Tensor y = options.centered ? std::get<0>(at::native_layer_norm(
                                          input, x.size(-1), gain_of(weight, options), {}, options.epsilon))
                                    : input * inverse_rms(input, options.epsilon) * gain_of(weight, options);
  return (bias.defined() ? y.add_(bias) : y).to(x.scalar_type());
}

NormedSum Kernels::add_and_norm(const Tensor& x, const DropoutMask& mask, const Tensor& residual,
                                const Tensor& weight, const Tensor& bias, const NormOptions& options) const {
  const Tensor sum = dropout(x, mask, residual);
  return {sum, norm(sum, weight, bias, options)};
}

Tensor Kernels::norm_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                              const Tensor& weight_gradient, const Tensor& bias_gradient,
                              const Tensor& residual, const NormOptions& options) const {
  const Tensor input = wide(x);
  const auto finished = [&](const Tensor& dx) {
    return (residual.defined() ? dx.add_(residual) : dx).to(x.scalar_type());
  };
  if (bias_gradient.defined()) {
    Kernels::add_column_sums(bias_gradient, dy);
  }
  if (options.centered) {
    const auto [y, mean, inverse] = at::native_layer_norm(input, x.size(-1), {}, {}, options.epsilon);
    const auto [dx, dweight, dbias] = at::native_layer_norm_backward(
        wide(dy), input, x.size(-1), mean, inverse, gain_of(weight, options), {}, {true, true, false});
    weight_gradient.add_(dweight);
    return finished(dx);
  }
  const Tensor inverse = inverse_rms(input, options.epsilon);
  const Tensor unit = input * inverse;
  Kernels::add_column_sums(weight_gradient, wide(dy) * unit);
  const Tensor dunit = wide(dy) * gain_of(weight, options);
  return finished((dunit - unit * (dunit * unit).mean(-1, true)) * inverse);
}

Tensor Kernels::norm_heads(const Tensor& qkv, const HeadNormOptions& options) const {
  const std::vector<Tensor> x = heads_by_row(qkv, options);
  return at::cat({Kernels::norm(x[0], options.query_weight, {}, options.norm),
                  Kernels::norm(x[1], options.key_weight, {}, options.norm), x[2]},
                 1)
      .view(qkv.sizes());
}

Tensor Kernels::norm_heads_backward(const Tensor& dy, const Tensor& qkv, const Tensor& weight_gradients,
                                    const HeadNormOptions& options) const {
  const std::vector<Tensor> x = heads_by_row(qkv, options);
  const std::vector<Tensor> above = heads_by_row(dy, options);
  const auto backward = [&](int part, const Tensor& weight) {
    return Kernels::norm_backward(above[part], x[part], weight, weight_gradients[part], {}, {}, options.norm);
  };
  return at::cat({backward(0, options.query_weight), backward(1, options.key_weight), above[2]}, 1)
      .view(qkv.sizes());
}

Tensor Kernels::gelu(const Tensor& x, GeluForm form) const { return at::gelu(x, approximation_of(form)); }

Tensor Kernels::gelu_backward(const Tensor& dy, const Tensor& x, const Tensor& bias_gradient,
                              GeluForm form) const {
  Tensor dx = at::gelu_backward(dy, x, approximation_of(form));
  if (bias_gradient.defined()) {
    Kernels::add_column_sums(bias_gradient, dx);
  }
  return dx;
}

Tensor Kernels::glu(const Tensor& x, Gate gate) const {
  const auto halves = wide(x).chunk(2, -1);
  return (gate_of(halves[0], gate) * halves[1]).to(x.scalar_type());
}

Tensor Kernels::glu_backward(const Tensor& dy, const Tensor& x, Gate gate) const {
  const auto halves = wide(x).chunk(2, -1);
  const Tensor dgate = gate == Gate::silu ? at::silu_backward(wide(dy) * halves[1], halves[0])
                                          : at::gelu_backward(wide(dy) * halves[1], halves[0], "tanh");
  return at::cat({dgate, wide(dy) * gate_of(halves[0], gate)}, -1).to(x.scalar_type());
}

Tensor Kernels::dropout_factors(const DropoutMask& mask, const Tensor& like) const {
  if (mask.rate == 0) {
    return at::ones({}, like.options());
  }
  if (mask.origins != nullptr && !like.is_cpu()) {
    // The loop below runs on the host. The tensor is only read.
    auto* on_device = const_cast<int32_t*>(mask.origins);
    const std::array size{2 * mask.origin_count};
    const Tensor origins = at::for_blob(on_device, size)
                               .options(like.options().dtype(at::kInt))
                               .target_device(like.device())
                               .make_tensor()
                               .cpu();
    DropoutMask on_host = mask;
    on_host.origins = origins.const_data_ptr<int32_t>();
    return Kernels::dropout_factors(on_host, at::empty(like.sizes(), at::kDouble)).to(like.options());
  }
  const Tensor factors = at::empty(like.sizes(), at::kDouble);
  auto* next = factors.data_ptr<double>();
  const int64_t columns = like.size(3);
  for (int64_t sample = 0; sample < like.size(0); ++sample) {
    for (int64_t head = 0; head < like.size(1); ++head) {
      for (int64_t position = 0; position < like.size(2); ++position) {
        const auto row = mask.row<double>(sample, head, position);
        for (int64_t column = 0; column < columns; ++column) {
          *next++ = row[column];
        }
      }
    }
  }
  return factors.to(like.options());
}

Tensor Kernels::dropout(const Tensor& x, const DropoutMask& mask, const Tensor& residual) const {
  const Tensor input = wide(x).unsqueeze(1);
  const Tensor y = (input * dropout_factors(mask, input)).view(x.sizes());
  return (residual.defined() ? y.add_(residual) : y).to(x.scalar_type());
}

void Kernels::rotate(const Tensor& qkv, const Tensor& cosines, const Tensor& sines,
                     const AttentionOptions& options) const {
  const Tensor heads = split_heads(qkv, options.head_size)
                           .narrow(1, 0, options.heads + options.kv_heads)
                           .narrow(3, 0, 2 * cosines.size(-1));
  const auto halves = wide(heads).chunk(2, -1);
  heads.copy_(
      at::cat({halves[0] * cosines - halves[1] * sines, halves[1] * cosines + halves[0] * sines}, -1));
}

Attention Kernels::attention(const Tensor& qkv, const AttentionOptions& options) const {
  if (options.sequences != nullptr) {
    return attention_by_length(*this, qkv, options);
  }
  const auto backward = [=, this](const Tensor& dy) {
    const Attended a(qkv, options);
    const Tensor kept = dropout_factors(options.dropout, a.weights);
    const Tensor dout = split_heads(wide(dy), options.head_size);
    const Tensor dweights = dout.matmul(a.v.mT()).mul_(kept);
    const Tensor dscores = dweights.sub_((dweights * a.weights).sum(-1, true)).mul_(a.weights);
    const Tensor dbias = options.trains_bias() ? score_bias_gradient(dscores, options) : Tensor();
    if (a.slopes.defined()) {
      dscores.mul_(a.slopes);
    }
    const auto for_keys = [&](const Tensor& x) {
      return x.unflatten(1, {options.kv_heads, -1}).sum(2).to(qkv.scalar_type());
    };
    AttentionGradients gradients =
        join_gradients({dscores.matmul(a.k).mul_(options.scale()).to(qkv.scalar_type()),
                        for_keys(dscores.mT().matmul(a.q).mul_(options.scale())),
                        for_keys((a.weights * kept).mT().matmul(dout))},
                       options);
    gradients.bias = dbias;
    return gradients;
  };
  const Attended a(qkv, options);
  const Tensor y = (a.weights * dropout_factors(options.dropout, a.weights)).matmul(a.v);
  return {join_heads(y).to(qkv.scalar_type()).contiguous(), backward};
}

void Kernels::cap_logits(const Tensor& logits, double cap) const {
  logits.copy_(wide(logits).div(cap).tanh_().mul_(cap));
}

Tensor Kernels::loss_terms(const Tensor& logits, const Tensor& targets) const {
  const auto [columns, present] = locate(targets, logits.size(1));
  return at::stack({wide(logits).logsumexp(1), (wide(logits.gather(1, columns)) * present).squeeze(1)});
}

void Kernels::loss_backward(const Tensor& logits, const Tensor& targets, const Tensor& log_sums,
                            const Tensor& scale, double cap) const {
  const auto [columns, present] = locate(targets, logits.size(1));
  const Tensor gradient = (wide(logits) - log_sums.unsqueeze(1)).exp_();
  gradient.scatter_add_(1, columns, -present.to(gradient.scalar_type())).mul_(scale);
  logits.copy_(cap > 0 ? gradient.mul_(cap_slopes(wide(logits), cap)) : gradient);
}

Tensor Kernels::loss_and_gradient(const Tensor& logits, const Tensor& targets, const Tensor& scale,
                                  double cap) const {
  const Tensor terms = loss_terms(logits, targets);
  const Tensor is_ignored = targets.lt(0);
  loss_backward(logits, targets, terms[0].masked_fill(is_ignored, ignored_log_sum), scale, cap);
  return terms[0].sub(terms[1]).masked_fill_(is_ignored, 0);
}

void Kernels::add_squares(const Tensor& sum, const Tensor& x) const {
  const Tensor exact = x.flatten().to(at::kDouble);
  sum.add_(exact.dot(exact));
}

void Kernels::update(const UpdateTarget& target, const UpdateRule<double>& rule) const {
  constexpr int64_t longest_run = 1 << 20;  // Bounds the temporaries.
  for (int64_t start = 0; start < target.master.numel(); start += longest_run) {
    const auto run = [&](const Tensor& flat) { return flat.slice(0, start, start + longest_run); };
    const Tensor master = run(target.master);
    const Tensor gradient = (run(target.gradient) * rule.gradient_scale).add_(master, rule.penalty);
    Tensor direction = gradient;
    if (!target.moments.empty()) {
      direction = run(target.moments[0]).mul_(rule.keep_first).add_(gradient, rule.add_first);
    }
    if (rule.looks_ahead) {
      direction = gradient.add_(direction, rule.keep_first);
    }
    master.mul_(rule.shrink);
    if (target.moments.size() == 2) {
      const Tensor second =
          run(target.moments[1]).mul_(rule.keep_second).addcmul_(gradient, gradient, rule.add_second);
      master.addcdiv_(direction, gradient.copy_(second).sqrt_().mul_(rule.second_scale).add_(rule.epsilon),
                      -rule.step_size);
    } else {
      master.sub_(direction, rule.step_size);
    }
  }
  if (target.working.defined()) {
    target.working.copy_(target.master);
  }
}

int64_t Kernels::temporaries() const { return 3; }

AttentionBytes Kernels::attention_bytes(const Tensor& qkv, const AttentionOptions& options) const {
  if (options.sequences != nullptr) {
    return attention_bytes_by_length(*this, qkv, options);
  }
  const int64_t scores = qkv.size(0) * options.heads * qkv.size(1) * options.keys(qkv);
  const int64_t queries =
      qkv.size(0) * options.heads * std::max(qkv.size(1), options.keys(qkv)) * options.head_size;
  const int64_t matrices = 4 + (has_offsets(qkv, options) ? 1 : 0) + (options.soft_cap > 0 ? 1 : 0);
  return {.scratch =
              (matrices * scores + 6 * queries) * static_cast<int64_t>(c10::elementSize(wide_type(qkv)))};
}

}  // namespace braid::kernels
