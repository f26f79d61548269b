#include "parallel/nn/layers/loss.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/projection.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

// The range of the classes that this rank's logits cover.
struct Classes {
  int64_t count = 0;
  Share share;
  int64_t first = 0;
  double soft_cap = 0;  // The logits have been through this cap, which backward must go through too.
};

Tensor record_loss(const Tensor& logits, const Tensor& targets, const Classes& classes, CostTracer& trace) {
  trace.check_type(logits);
  if (targets.is_floating_point() || targets.numel() * logits.size(-1) != logits.numel()) {
    throw bad_input("the loss needs one integer target for each row of logits");
  }
  trace.limit_ids(targets, {FieldSpec().allowed.begin, classes.count});
  const int64_t bytes = 2 * targets.numel() * classes.share.parts *
                        static_cast<int64_t>(c10::elementSize(kernels::wide_type(logits)));
  Operation operation{.saved_bytes = trace.bytes(logits.sizes().vec()), .scratch_bytes = 4 * bytes};
  if (classes.share.parts > 1) {
    operation.forward_collective = {CollectiveKind::all_gather, bytes};
  }
  return trace.record(operation);
}

// Backward overwrites `logits` with their gradient.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const Classes& classes,
                     const Context& context) {
  if (CostTracer* trace = context.trace) {
    return record_loss(logits, targets, classes, *trace);
  }
  if (context.logits != nullptr) {
    *context.logits = logits;
  }

  const Share share = classes.share;
  const Tensor rows = untracked(logits).flatten(0, -2);
  const Tensor columns = targets.flatten().sub(classes.first);
  const Tensor terms =
      at::zeros({share.parts, 2, targets.numel()}, rows.options().dtype(kernels::wide_type(rows)));
  terms[share.index].copy_(context.kernels->loss_terms(rows, columns));
  if (share.parts > 1 && context.tensor_group != nullptr) {
    context.tensor_group->all_gather(terms).wait();
  }
  const Tensor log_sums = terms.select(1, 0).logsumexp(0);
  const Tensor is_ignored = targets.flatten().lt(0);
  const Tensor loss = log_sums.sub(terms.select(1, 1).sum(0)).masked_fill_(is_ignored, 0).sum(at::kDouble);

  log_sums.masked_fill_(is_ignored, kernels::ignored_log_sum);
  return with_backward({logits}, loss, [=, shape = logits.sizes().vec()](const Tensor& scale) {
    context.kernels->loss_backward(rows, columns, log_sums, scale, classes.soft_cap);
    return std::vector{rows.view(shape)};
  });
}

// The same over an unsharded vocabulary, with one kernel in backward. Until then the loss reads zero.
Tensor deferred_cross_entropy(const Tensor& logits, const Tensor& targets, double soft_cap,
                              const kernels::Kernels& kernels) {
  const Tensor rows = untracked(logits).flatten(0, -2);
  const Tensor loss = rows.new_zeros({}, at::kDouble);
  return with_backward({logits}, loss, [=, &kernels, shape = logits.sizes().vec()](const Tensor& scale) {
    loss.add_(
        kernels.loss_and_gradient(rows, targets.flatten().contiguous(), scale, soft_cap).sum(at::kDouble));
    return std::vector{rows.view(shape)};
  });
}

// The graph does not see the cap: the loss's kernels apply its derivative, as they overwrite the logits.
Tensor logits_of(const ColumnLinear& output, const Tensor& x, double soft_cap, const Context& context) {
  Tensor logits = project(x,
                          {.weight = output.weight(),
                           .bias = output.bias(),
                           .split = ProjectionSplit::column,
                           .gives_logits = true},
                          context);
  if (soft_cap > 0 && context.trace != nullptr) {
    context.trace->record({.output = logits.sizes().vec(), .has_gradient_in_output = true});
  } else if (soft_cap > 0) {
    context.kernels->cap_logits(untracked(logits).flatten(0, -2), soft_cap);
  }
  return logits;
}

// For a loss that nothing reads before the backward pass has run.
Tensor final_loss(const ColumnLinear& output, const Tensor& x, const Tensor& targets, OutputVocabulary vocab,
                  const Context& context) {
  if (context.trace != nullptr || context.tensor.parts > 1 || !c10::GradMode::is_enabled()) {
    return vocabulary_loss(output, x, targets, vocab, context);
  }
  return deferred_cross_entropy(logits_of(output, x, vocab.soft_cap, context), targets, vocab.soft_cap,
                                *context.kernels);
}

// A head over some of a micro-batch's tokens.
class HeadChunk final : public Block {
 public:
  HeadChunk(ColumnLinear output, Tensor targets, OutputVocabulary vocab)
      : output_(output), targets_(std::move(targets)), vocab_(vocab) {}

  std::vector<std::string> inputs() const override { return {hidden_value}; }

  Values forward(const Values& inputs, const Context& context) const override {
    return {{loss_value, final_loss(output_, inputs.at(hidden_value), targets_, vocab_, context)}};
  }

 private:
  ColumnLinear output_;
  Tensor targets_;
  OutputVocabulary vocab_;
};

// Each chunk reads all of the weight and its gradient again, which pays off only with a few hundred tokens.
int chunk_count(int64_t tokens) { return static_cast<int>(std::clamp<int64_t>(tokens / 192, 1, 8)); }

Tensor rows_in(const Tensor& rows, Share part) {
  const Range range = split(rows.size(0), part);
  return rows.slice(0, range.begin, range.end);
}

Tensor chunked_loss(const ColumnLinear& output, const Tensor& x, const Tensor& targets,
                    OutputVocabulary vocab, const Context& context) {
  const int parts = chunk_count(targets.numel());
  const Tensor rows = operand(x).flatten(0, -2);
  const auto head = [=](int part) {
    return HeadChunk(output, rows_in(targets.flatten(), {part, parts}), vocab);
  };
  if (CostTracer* trace = context.trace) {
    Tensor loss = trace->record({.inputs = {x}, .saves_inputs = true});
    for (int part = parts - 1; part >= 0; --part) {
      trace->within_backward(
          [&] { head(part).forward({{hidden_value, rows_in(rows, {part, parts})}}, context); },
          trace->bytes(x.sizes().vec()));
    }
    return loss;
  }

  Tensor loss = rows.new_zeros({}, at::kDouble);
  if (!c10::GradMode::is_enabled()) {
    for (int part = 0; part < parts; ++part) {
      loss.add_(head(part).forward({{hidden_value, rows_in(rows, {part, parts})}}, context).at(loss_value));
    }
    return loss;
  }
  Context without_deferral = context;
  without_deferral.deferred = nullptr;
  return with_backward({x}, loss, [=, shape = x.sizes().vec()](const Tensor& scale) {
    const Tensor dx = rows.new_empty(rows.sizes());
    for (int part = 0; part < parts; ++part) {
      Values values{{hidden_value, rows_in(rows, {part, parts})}};
      Values gradients{{loss_value, scale}};
      BlockGraph::record(head(part), values, without_deferral).backward(gradients);
      loss.add_(values.at(loss_value));
      rows_in(dx, {part, parts}).copy_(gradients.at(hidden_value));
    }
    return std::vector{dx.view(shape)};
  });
}

}  // namespace

Tensor vocabulary_loss(const ColumnLinear& output, const Tensor& x, const Tensor& targets,
                       OutputVocabulary vocab, const Context& context) {
  const std::optional<TensorSplit>& rule = context.parameters->spec().parameters[output.weight().first].split;
  const int64_t first = split(vocab.size, context.tensor, rule ? rule->granule : 1).begin;
  return cross_entropy(
      logits_of(output, x, vocab.soft_cap, context), targets,
      {.count = vocab.size, .share = context.tensor, .first = first, .soft_cap = vocab.soft_cap}, context);
}

Values predict_tokens(const ColumnLinear& output, const Tensor& x, const Tensor& targets,
                      OutputVocabulary vocab, const Context& context) {
  const bool is_chunked =
      context.selective_recompute && context.logits == nullptr && chunk_count(targets.numel()) > 1;
  const Tensor loss = (is_chunked ? chunked_loss : final_loss)(output, x, targets, vocab, context);
  if (context.trace != nullptr) {
    context.trace->require_as_loss(loss);
  }
  return {{loss_value, loss}};
}

Values classify(const Tensor& logits, const Tensor& targets, const Context& context) {
  if (context.trace != nullptr) {
    const Tensor number = cross_entropy(logits, targets, {logits.size(-1)}, context);
    return {{loss_value, number}, {hits_value, number}};
  }
  return {{loss_value,
           cross_entropy(logits.clone(at::MemoryFormat::Contiguous), targets, {logits.size(-1)}, context)},
          {hits_value, untracked(logits).argmax(-1).eq(targets).sum(at::kDouble)}};
}

}  // namespace braid
