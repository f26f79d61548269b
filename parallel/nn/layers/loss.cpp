#include "parallel/nn/layers/loss.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/preference.h"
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
  trace.consume(logits);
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

// The cross-entropy of each row of some logits, which its backward pass overwrites with their gradient.
class RowLosses {
 public:
  RowLosses(const Tensor& logits, const Tensor& targets, const Classes& classes, const Context& context)
      : kernels_(context.kernels),
        soft_cap_(classes.soft_cap),
        logits_(untracked(logits)),
        rows_(logits_.flatten(0, -2)),
        columns_(targets.flatten().sub(classes.first)) {
    const Share share = classes.share;
    const Tensor terms =
        at::zeros({share.parts, 2, targets.numel()}, rows_.options().dtype(kernels::wide_type(rows_)));
    terms[share.index].copy_(kernels_->loss_terms(rows_, columns_));
    if (share.parts > 1 && context.tensor_group != nullptr) {
      context.tensor_group->all_gather(terms).wait();
    }
    log_sums_ = terms.select(1, 0).logsumexp(0);
    const Tensor is_ignored = targets.flatten().lt(0);
    losses_ = log_sums_.sub(terms.select(1, 1).sum(0)).masked_fill_(is_ignored, 0);
    log_sums_.masked_fill_(is_ignored, kernels::ignored_log_sum);
  }

  Range all() const { return {0, rows_.size(0)}; }
  Tensor sum(Range rows) const { return part(losses_, rows).sum(at::kDouble); }

  // `scale` is the gradient of those rows' sum. Once all rows have had theirs, the result is complete.
  Tensor backward(Range rows, const Tensor& scale) const {
    if (!rows.empty()) {
      kernels_->loss_backward(part(rows_, rows), part(columns_, rows), part(log_sums_, rows), scale,
                              soft_cap_);
    }
    return logits_;
  }

 private:
  static Tensor part(const Tensor& x, Range rows) { return x.slice(0, rows.begin, rows.end); }

  const kernels::Kernels* kernels_;
  double soft_cap_;
  Tensor logits_;
  Tensor rows_;
  Tensor columns_;
  Tensor log_sums_;
  Tensor losses_;
};

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const Classes& classes,
                     const Context& context) {
  if (CostTracer* trace = context.trace) {
    return record_loss(logits, targets, classes, *trace);
  }
  if (context.logits != nullptr) {
    *context.logits = logits;
  }
  const RowLosses losses(logits, targets, classes, context);
  return with_backward({logits}, losses.sum(losses.all()), [=](const Tensor& scale) {
    return std::vector{losses.backward(losses.all(), scale)};
  });
}

Classes own_classes(const ColumnLinear& output, OutputVocabulary vocab, const Context& context) {
  const std::optional<TensorSplit>& rule = context.parameters->spec().parameters[output.weight().first].split;
  return {.count = vocab.size,
          .share = context.tensor,
          .first = split(vocab.size, context.tensor, rule ? rule->granule : 1).begin,
          .soft_cap = vocab.soft_cap};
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
// Fewer tokens never make a larger chunk, so the largest micro-batch bounds the memory of all.
int64_t chunk_size(int64_t tokens) { return std::max<int64_t>(192, ceil_div(tokens, 8)); }
int chunk_count(int64_t tokens) { return static_cast<int>(ceil_div(tokens, chunk_size(tokens))); }

Tensor rows_in(const Tensor& rows, int chunk) {
  const int64_t size = chunk_size(rows.size(0));
  return rows.slice(0, chunk * size, (chunk + 1) * size);
}

Tensor chunked_loss(const ColumnLinear& output, const Tensor& x, const Tensor& targets,
                    OutputVocabulary vocab, const Context& context) {
  const int parts = chunk_count(targets.numel());
  const Tensor rows = operand(x).flatten(0, -2);
  const auto head = [=](int part) { return HeadChunk(output, rows_in(targets.flatten(), part), vocab); };
  if (CostTracer* trace = context.trace) {
    Tensor loss = trace->record({.inputs = {x}, .saves_inputs = true});
    for (int part = parts - 1; part >= 0; --part) {
      trace->within_backward([&] { head(part).forward({{hidden_value, rows_in(rows, part)}}, context); },
                             trace->bytes(x.sizes().vec()));
    }
    return loss;
  }

  Tensor loss = rows.new_zeros({}, at::kDouble);
  if (!c10::GradMode::is_enabled()) {
    for (int part = 0; part < parts; ++part) {
      loss.add_(head(part).forward({{hidden_value, rows_in(rows, part)}}, context).at(loss_value));
    }
    return loss;
  }
  Context without_deferral = context;
  without_deferral.deferred = nullptr;
  return with_backward({x}, loss, [=, shape = x.sizes().vec()](const Tensor& scale) {
    const Tensor dx = rows.new_empty(rows.sizes());
    for (int part = 0; part < parts; ++part) {
      Values values{{hidden_value, rows_in(rows, part)}};
      Values gradients{{loss_value, scale}};
      BlockGraph::record(head(part), values, without_deferral).backward(gradients);
      loss.add_(values.at(loss_value));
      rows_in(dx, part).copy_(gradients.at(hidden_value));
    }
    return std::vector{dx.view(shape)};
  });
}

}  // namespace

Tensor vocabulary_loss(const ColumnLinear& output, const Tensor& x, const Tensor& targets,
                       OutputVocabulary vocab, const Context& context) {
  return cross_entropy(logits_of(output, x, vocab.soft_cap, context), targets,
                       own_classes(output, vocab, context), context);
}

TargetPositions at_target_positions(const Tensor& x, const Tensor& targets, const Context& context) {
  if (context.packing == nullptr) {
    return {x, targets, context};
  }
  const Tensor& places = context.packing->target_places;
  const Context selected = context.in_stream(Stream::targets);
  if (places.numel() == x.size(1)) {
    return {x, targets, selected};
  }
  if (CostTracer* trace = context.trace) {
    return {trace->record({.inputs = {x}, .output = {1, places.numel(), x.size(2)}}),
            targets.narrow(1, 0, places.numel()), selected};
  }
  const auto backward = [=, shape = x.sizes().vec()](const Tensor& dy) {
    return std::vector{dy.new_zeros(shape).index_copy_(1, places, dy)};
  };
  return {with_backward({x}, operand(x).index_select(1, places), backward), targets.index_select(1, places),
          selected};
}

Tensor sequence_log_probabilities(const ColumnLinear& output, const TargetPositions& input,
                                  OutputVocabulary vocab) {
  const Context& context = input.context;
  const Tensor logits = logits_of(output, input.x, vocab.soft_cap, context);
  const kernels::Sequences& sequences = context.packed_row()->sequences;
  if (CostTracer* trace = context.trace) {
    Tensor loss = record_loss(logits, input.targets, own_classes(output, vocab, context), *trace);
    if (context.context_part.parts > 1) {
      const int64_t bytes = sequences.count() * int64_t{sizeof(double)};
      trace->record_collectives(Collective{CollectiveKind::all_reduce, bytes, parallel::Axis::context}, {});
    }
    return loss;
  }
  const RowLosses losses(logits, input.targets, own_classes(output, vocab, context), context);
  std::vector<Tensor> sums(sequences.count());
  for (int64_t index = 0; index < sequences.count(); ++index) {
    sums[index] = losses.sum(sequences[index]);
  }
  const Tensor totals = at::stack(sums).neg_();
  if (context.context_group != nullptr) {
    context.context_group->all_reduce(totals).wait();
  }
  return with_backward({logits}, totals, [=, &sequences](const Tensor& dy) {
    const Tensor scales = dy.neg();
    Tensor gradient;
    for (int64_t index = 0; index < sequences.count(); ++index) {
      gradient = losses.backward(sequences[index], scales[index]);
    }
    return std::vector{gradient};
  });
}

Values predict_tokens(const ColumnLinear& output, const Tensor& x, const Tensor& targets,
                      OutputVocabulary vocab, const Context& context) {
  const TargetPositions input = at_target_positions(x, targets, context);
  if (const std::optional<double> beta = context.parameters->spec().dpo_beta) {
    return preference_loss(sequence_log_probabilities(output, input, vocab), *beta, context);
  }
  const bool is_chunked =
      context.selective_recompute && context.logits == nullptr && chunk_count(input.targets.numel()) > 1;
  const Tensor loss =
      (is_chunked ? chunked_loss : final_loss)(output, input.x, input.targets, vocab, input.context);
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
