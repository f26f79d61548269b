#include "parallel/layers/vocabulary.h"

#include <ATen/ops/zeros.h>

#include "parallel/autograd.h"
#include "parallel/trace.h"

namespace braid {

using at::Tensor;

TokenEmbedding::TokenEmbedding(const Scope& scope, int64_t vocab, int64_t hidden, float deviation)
    : vocab_(vocab),
      weight_(scope.parameter("weight", {vocab, hidden}, {.deviation = deviation},
                              vocabulary_features(vocab).split_along(0))) {}

Tensor TokenEmbedding::operator()(const Tensor& tokens, const Context& context) const {
  const Shape shape{tokens.size(0), tokens.size(1), context.parameters->shape(weight_).back()};
  if (Trace* trace = context.trace) {
    return trace->note({.output = shape,
                        .weight = weight_,
                        .scratch_bytes = 3 * trace->bytes(shape),
                        .forward_collective = Collective{CollectiveKind::all_reduce, trace->bytes(shape)}});
  }

  // A token of another rank's range reads any row here, and is then zeroed.
  const Range mine = split(vocab_, context.tensor);
  const Tensor shifted = tokens.flatten().sub(mine.begin);
  const Tensor rows = shifted.clamp(0, mine.size() - 1);
  const Tensor elsewhere = rows.ne(shifted).unsqueeze(1);
  const bool is_split = context.tensor.parts > 1;
  const Tensor y = context.parameters->weight(weight_).index_select(0, rows);
  if (is_split) context.sum_over_tensor_group(y.masked_fill_(elsewhere, 0)).wait();

  return with_backward({}, y.view(shape), [=, this](const Tensor& dy) {
    const Tensor terms = dy.flatten(0, 1).to(wide_type(dy));
    context.parameters->gradient(weight_).index_add_(0, rows,
                                                     is_split ? terms.masked_fill(elsewhere, 0) : terms);
    return std::vector<Tensor>();
  });
}

PositionEmbedding::PositionEmbedding(const Scope& scope, int64_t positions, int64_t hidden, float deviation)
    : weight_(scope.parameter("weight", {positions, hidden}, {.deviation = deviation})) {}

Tensor PositionEmbedding::operator()(const Tensor& x, const Context& context) const {
  if (Trace* trace = context.trace) {
    return trace->note({.inputs = {x}, .output = x.sizes().vec(), .weight = weight_});
  }
  const Tensor y = untracked(x).add(context.parameters->weight(weight_).narrow(0, 0, x.size(1)));
  return with_backward({x}, y, [=, this](const Tensor& dy) {
    context.kernels->add_column_sums(context.parameters->gradient(weight_).narrow(0, 0, dy.size(1)).flatten(),
                                     dy.flatten(1));
    return std::vector{dy};
  });
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, int64_t vocab, const Context& context) {
  const Shape all_terms{context.tensor.parts, 2, targets.numel()};
  if (Trace* trace = context.trace) {
    const auto bytes = element_count(all_terms) * static_cast<int64_t>(c10::elementSize(wide_type(logits)));
    return trace->note({.saved_bytes = trace->bytes(logits.sizes().vec()),
                        .scratch_bytes = 4 * bytes,
                        .forward_collective = Collective{CollectiveKind::all_gather, bytes}});
  }

  const Tensor rows = untracked(logits).flatten(0, 1);
  const Tensor columns = targets.flatten().sub(split(vocab, context.tensor).begin);
  const Tensor terms = at::zeros(all_terms, rows.options().dtype(wide_type(rows)));
  terms[context.tensor.index].copy_(context.kernels->loss_terms(rows, columns));
  if (context.tensor_group != nullptr) context.tensor_group->all_gather(terms).wait();
  const Tensor log_sums = terms.select(1, 0).logsumexp(0);
  const Tensor loss = log_sums.sub(terms.select(1, 1).sum(0)).sum(at::kDouble);

  return with_backward({logits}, loss, [=, shape = logits.sizes().vec()](const Tensor& scale) {
    context.kernels->loss_backward(rows, columns, log_sums, scale);
    return std::vector{rows.view(shape)};
  });
}

}  // namespace braid
