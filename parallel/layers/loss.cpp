#include "parallel/layers/loss.h"

#include <ATen/ops/zeros.h>

#include "parallel/layers/kit.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

// Backward overwrites `logits` with their gradient.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, int64_t classes, Share share,
                     const Context& context) {
  const Shape all_terms{share.parts, 2, targets.numel()};
  if (Trace* trace = context.trace) {
    trace->check_type(logits);
    if (targets.is_floating_point() || targets.numel() * logits.size(-1) != logits.numel()) {
      throw bad_input("the loss needs one integer target for each row of logits");
    }
    trace->limit(targets, {FieldSpec().allowed.begin, classes});
    const auto bytes = element_count(all_terms) * static_cast<int64_t>(c10::elementSize(wide_type(logits)));
    Operation operation{.saved_bytes = trace->bytes(logits.sizes().vec()), .scratch_bytes = 4 * bytes};
    if (share.parts > 1) operation.forward_collective = {CollectiveKind::all_gather, bytes};
    return trace->note(operation);
  }
  if (context.logits != nullptr) *context.logits = logits;

  const Tensor rows = operand(logits).flatten(0, -2);
  const Tensor columns = targets.flatten().sub(split(classes, share).begin);
  const Tensor terms = at::zeros(all_terms, rows.options().dtype(wide_type(rows)));
  terms[share.index].copy_(context.kernels->loss_terms(rows, columns));
  if (share.parts > 1 && context.tensor_group != nullptr) context.tensor_group->all_gather(terms).wait();
  const Tensor log_sums = terms.select(1, 0).logsumexp(0);
  const Tensor is_ignored = targets.flatten().lt(0);
  const Tensor loss = log_sums.sub(terms.select(1, 1).sum(0)).masked_fill_(is_ignored, 0).sum(at::kDouble);

  // Against so large a sum every probability is zero, and so is the row's gradient.
  log_sums.masked_fill_(is_ignored, 1e30);
  return with_backward({logits}, loss, [=, shape = logits.sizes().vec()](const Tensor& scale) {
    context.kernels->loss_backward(rows, columns, log_sums, scale);
    return std::vector{rows.view(shape)};
  });
}

}  // namespace

Tensor vocabulary_loss(const ColumnLinear& output, const Tensor& x, const Tensor& targets, int64_t vocab,
                       const Context& context) {
  return cross_entropy(output(x, context), targets, vocab, context.tensor, context);
}

Values classify(const Tensor& logits, const Tensor& targets, const Context& context) {
  if (context.trace != nullptr) {
    const Tensor number = cross_entropy(logits, targets, logits.size(-1), {}, context);
    return {{loss_value, number}, {hits_value, number}};
  }
  return {{loss_value, cross_entropy(logits.clone(), targets, logits.size(-1), {}, context)},
          {hits_value, untracked(logits).argmax(-1).eq(targets).sum(at::kDouble)}};
}

}  // namespace braid
