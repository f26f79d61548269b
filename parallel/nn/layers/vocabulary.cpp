#include "parallel/nn/layers/vocabulary.h"

#include <ATen/core/List.h>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/token_rows.h"

namespace braid {
namespace {

using at::Tensor;

// A GPU's `index_add_` sums in any order, and so the tensor ranks' copies of a replicated table would drift
// apart.
void add_to_rows(const Tensor& table, const Tensor& rows, const Tensor& terms, bool is_replicated) {
  if (!is_replicated || terms.is_cpu()) {
    table.index_add_(0, rows, terms);
  } else {
    table.index_put_(c10::List<std::optional<Tensor>>({rows}), terms, /*accumulate=*/true);
  }
}

// `y` has the frozen table's row for each of `tokens`.
Tensor with_token_rows(const Tensor& y, const Tensor& tokens, const TokenRows& token_rows, int64_t frozen_row,
                       const Context& context) {
  const Tensor shifted = tokens.flatten().sub(token_rows.ids().begin);
  const Tensor rows = shifted.clamp(0, token_rows.ids().size() - 1);
  const Tensor is_old = rows.ne(shifted).unsqueeze(1);
  const Tensor trained = context.parameters->weight(token_rows.rows()).index_select(0, rows);
  Tensor replaced = y.flatten(0, -2).where(is_old, trained).view(y.sizes());
  if (!token_rows.is_trained(context)) {
    return replaced;
  }
  const Tensor is_skipped = is_old.logical_or(tokens.eq(frozen_row).view({-1, 1}));
  return with_backward({}, replaced, [=](const Tensor& dy) {
    add_to_rows(context.parameters->gradient(token_rows.rows()), rows,
                kernels::wide(dy.flatten(0, -2)).masked_fill(is_skipped, 0), context.tensor.parts > 1);
    return std::vector<Tensor>();
  });
}

}  // namespace

TokenEmbedding::TokenEmbedding(const Scope& scope, int64_t vocab, int64_t hidden, EmbeddingOptions options)
    : frozen_row_(options.frozen_row),
      weight_(scope.parameter(
          "weight", {vocab, hidden}, {.deviation = options.deviation},
          options.is_divided ? std::optional(vocabulary_features(vocab).split_along(0)) : std::nullopt)) {}

Tensor TokenEmbedding::operator()(const Tensor& tokens, const Context& context) const {
  Shape shape = tokens.sizes().vec();
  shape.push_back(context.parameters->shape(weight_).back());
  const ParameterSpec& table = context.parameters->spec().parameters[weight_.first];
  const int64_t vocab = table.shape[0];
  const bool is_split = table.split && table.split->axis == 0 && context.tensor.parts > 1;
  const bool is_trained = context.parameters->is_trained(weight_);
  const TokenRows token_rows(weight_, context);
  if (CostTracer* trace = context.trace) {
    trace->limit_ids(tokens, {0, vocab});
    const int64_t kept = is_trained || token_rows.is_trained(context)
                             ? tokens.numel() * static_cast<int64_t>(sizeof(int64_t) + sizeof(bool))
                             : 0;
    Operation operation{
        .output = shape, .weight = weight_, .saved_bytes = kept, .scratch_bytes = 3 * trace->bytes(shape)};
    if (is_split) {
      operation.forward_collective = {CollectiveKind::all_reduce, trace->bytes(shape)};
    }
    return trace->record(operation);
  }

  // A token of another rank's range reads any row here, and is then zeroed.
  const Range local = is_split ? split(vocab, context.tensor, table.split->granule) : Range{0, vocab};
  const Tensor shifted = tokens.flatten().sub(local.begin);
  const Tensor rows = shifted.clamp(0, local.size() - 1);
  const Tensor elsewhere = rows.ne(shifted).unsqueeze(1);
  const Tensor y = context.parameters->weight(weight_).index_select(0, rows);
  if (is_split) {
    sum_over_tensor_group(y.masked_fill_(elsewhere, 0), context).wait();
  }
  if (token_rows) {
    return with_token_rows(y.view(shape), tokens, token_rows, frozen_row_, context);
  }
  if (!is_trained) {
    return y.view(shape);
  }

  const bool has_frozen = local.contains(frozen_row_);
  if (has_frozen) {
    elsewhere.logical_or_(tokens.eq(frozen_row_).view({-1, 1}));
  }
  return with_backward({}, y.view(shape), [=, *this](const Tensor& dy) {
    Tensor terms = kernels::wide(dy.flatten(0, -2));
    if (is_split || has_frozen) {
      terms = terms.masked_fill(elsewhere, 0);
    }
    add_to_rows(context.parameters->gradient(weight_), rows, terms, !is_split && context.tensor.parts > 1);
    return std::vector<Tensor>();
  });
}

PositionEmbedding::PositionEmbedding(const Scope& scope, int64_t positions, int64_t hidden, float deviation,
                                     int64_t unused)
    : unused_(unused),
      weight_(scope.parameter("weight", {unused + positions, hidden}, {.deviation = deviation})) {}

Tensor PositionEmbedding::operator()(const Tensor& x, const Context& context) const {
  if (CostTracer* trace = context.trace) {
    return trace->record({.inputs = {x}, .output = x.sizes().vec(), .weight = weight_});
  }
  if (const PackedRow* row = context.packed_row()) {
    const Tensor rows = row->positions.add(unused_);
    const Tensor y = operand(x).add(context.parameters->weight(weight_).index_select(0, rows));
    return with_backward({x}, y, [=, *this](const Tensor& dy) {
      if (context.parameters->is_trained(weight_)) {
        add_to_rows(context.parameters->gradient(weight_), rows, kernels::wide(dy[0]),
                    context.tensor.parts > 1);
      }
      return std::vector{dy};
    });
  }
  const Tensor y = operand(x).add(context.parameters->weight(weight_).narrow(0, unused_, x.size(1)));
  return with_backward({x}, y, [=, *this](const Tensor& dy) {
    if (context.parameters->is_trained(weight_)) {
      context.kernels->add_column_sums(
          context.parameters->gradient(weight_).narrow(0, unused_, dy.size(1)).flatten(), dy.flatten(1));
    }
    return std::vector{dy};
  });
}

}  // namespace braid
