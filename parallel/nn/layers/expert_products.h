// Runs one rank's experts on the tokens that have come to it.
#pragma once

#include "kernels/kernels.h"
#include "parallel/nn/layers/expert_dispatch.h"
#include "parallel/nn/layers/experts.h"

namespace braid {

/// The most choices whose activations a rank keeps for backward. It computes those of any others again, so
/// that no routing, however skewed, takes more memory than the planner has allowed for.
inline int64_t kept_choices(int64_t even_load) { return even_load + even_load / 2; }

/// The most choices that run at once. Several chunks fit in what is kept, so little of that is left unused.
inline int64_t choices_per_chunk(int64_t even_load, const kernels::Kernels& kernels) {
  constexpr int64_t fewest = 64;
  return std::clamp(ceil_div(even_load, 2), fewest, kernels.expert_chunk_rows());
}

/// Each choice of one of this rank's experts is a row. The rows are sorted by expert, and run in chunks of
/// bounded size, each as grouped products.
class ExpertProducts {
 public:
  /// `weights` are the router's, for the tokens that have arrived.
  ExpertProducts(const MixtureOfExperts::Declaration& layer, const ExpertArrivals& arrivals,
                 at::Tensor weights, const Context& context);

  /// For each token, the weighted sum of these experts' outputs, in the wide type.
  at::Tensor forward(const at::Tensor& x);

  /// Both are wide. The other ranks' experts add nothing to them.
  struct Gradients {
    at::Tensor x;
    at::Tensor weights;
  };

  /// It also adds to the experts' gradients.
  Gradients backward(const at::Tensor& x, const at::Tensor& dy) &&;

 private:
  struct Chunk {
    at::Tensor tokens;  // Of each row.
    at::Tensor places;  // Of its choice among all tokens', and so of its weight.
    std::vector<kernels::RowGroup> groups;
    at::Tensor gate_up;  // The first product's result, if it is kept.
  };

  void cut_into_chunks(const std::vector<int64_t>& counts, const at::Tensor& rows, int64_t most);
  at::Tensor product(const Chunk& chunk, const at::Tensor& x, const at::Tensor& stack) const;
  at::Tensor stack(ParameterRef weight) const;

  const MixtureOfExperts::Declaration& layer_;
  Context context_;
  kernels::Gate gate_;
  at::Tensor weights_;
  int64_t rows_to_keep_;
  std::vector<Chunk> chunks_;
};

}  // namespace braid
