// The rows of new tokens, which train while the rest of their embedding or output layer is frozen.
#pragma once

#include "parallel/nn/cost_tracer.h"

namespace braid {

/// The trained rows of one use of a table, which take the place of the table's own. See `TokenRowsSpec`.
/// Tensor ranks divide the table but not these, so each computes all of their gradient, from the same bits.
class TokenRows {
 public:
  /// There are none in LoRA's base model. The context must be passed to each call again.
  TokenRows(ParameterRef table, const Context& context);

  explicit operator bool() const { return spec_ != nullptr; }
  bool is_trained(const Context& context) const;
  ParameterRef rows() const { return spec_->rows; }
  /// The tokens that they stand for.
  Range ids() const { return ids_; }

  /// The rest is for an output layer. Its input `x`, its `logits` and their gradients are matrices with a row
  /// for each of `positions`, and the logits are this tensor rank's.
  void add_costs(Operation& operation, int64_t positions, const Context& context) const;
  void replace_logits(const at::Tensor& logits, const at::Tensor& x, const at::Tensor& bias,
                      const Context& context) const;
  /// `dx` has been computed with the table's own rows.
  void correct_input_gradient(const at::Tensor& dx, const at::Tensor& dlogits, const Context& context) const;
  /// Collective over the tensor group.
  void add_gradient(const at::Tensor& x, const at::Tensor& dlogits, const Context& context) const;

 private:
  const TokenRowsSpec* spec_ = nullptr;
  Range ids_;
  // Those of the tokens whose logits this rank has: as rows of its part of the table, and as trained rows.
  Range in_table_;
  Range in_rows_;
};

}  // namespace braid
