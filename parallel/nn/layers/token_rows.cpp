#include "parallel/nn/layers/token_rows.h"

#include <algorithm>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/projection.h"

namespace braid {
namespace {

at::Tensor rows_within(const at::Tensor& x, Range rows) { return x.slice(0, rows.begin, rows.end); }

}  // namespace

TokenRows::TokenRows(ParameterRef table, const Context& context) {
  const ModelSpec& model = context.parameters->spec();
  // Without LoRA, DPO's reference comes from the first weights, whose rows an earlier job may have trained.
  if (context.uses_adapters || model.adapters.empty()) {
    spec_ = model.token_rows_of(table.first);
  }
  if (spec_ == nullptr) {
    return;
  }
  ids_ = {spec_->first, spec_->first + model.parameters[spec_->rows.first].shape[0]};
  const ParameterSpec& whole = model.parameters[table.first];
  const Range local =
      whole.split ? split(whole.shape[0], context.tensor, whole.split->granule) : Range{0, whole.shape[0]};
  if (const Range own = intersect(ids_, local); !own.empty()) {
    in_table_ = {own.begin - local.begin, own.end - local.begin};
    in_rows_ = {own.begin - ids_.begin, own.end - ids_.begin};
  }
}

bool TokenRows::is_trained(const Context& context) const {
  return spec_ != nullptr && context.parameters->is_trained(spec_->rows);
}

void TokenRows::add_costs(Operation& operation, int64_t positions, const Context& context) const {
  const Shape shape = context.parameters->shape(rows());
  const double flops = 2.0 * static_cast<double>(positions * element_count(shape));
  const int64_t logit_bytes = context.trace->bytes({positions, ids_.size()});
  operation.flops += flops;
  operation.scratch_bytes += logit_bytes + context.trace->bytes(shape);
  ++operation.kernel_calls;
  if (is_trained(context)) {
    operation.adapter_collective = {CollectiveKind::all_reduce, logit_bytes};
  } else {
    operation.frozen_flops += flops;
  }
}

void TokenRows::replace_logits(const at::Tensor& logits, const at::Tensor& x, const at::Tensor& bias,
                               const Context& context) const {
  if (in_table_.empty()) {
    return;
  }
  const at::Tensor own = x.new_empty({x.size(0), in_table_.size()});
  context.kernels->matmul(own, x, rows_within(context.parameters->weight(rows()), in_rows_).t(),
                          {.bias = bias.defined() ? rows_within(bias, in_table_) : bias});
  columns_of(logits, in_table_).copy_(own);
}

void TokenRows::correct_input_gradient(const at::Tensor& dx, const at::Tensor& dlogits,
                                       const Context& context) const {
  if (in_table_.empty()) {
    return;
  }
  const at::Tensor change = rows_within(context.parameters->weight(rows()), in_rows_)
                                .sub(rows_within(context.parameters->weight(spec_->table), in_table_));
  context.kernels->matmul(dx, columns_of(dlogits, in_table_).contiguous(), change, {.accumulate = true});
}

void TokenRows::add_gradient(const at::Tensor& x, const at::Tensor& dlogits, const Context& context) const {
  const at::Tensor all = dlogits.new_zeros({dlogits.size(0), ids_.size()});
  columns_of(all, in_rows_).copy_(columns_of(dlogits, in_table_));
  sum_over_tensor_group(all, context).wait();
  add_weight_gradient(rows(), all, x, context);
}

}  // namespace braid
