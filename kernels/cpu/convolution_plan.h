// Which pixels and which taps make each result of a direct convolution, or of its input's gradient.
#pragma once

#include <vector>

#include "kernels/cpu/convolution_shape.h"
#include "kernels/cpu/pointer_product.h"

namespace braid::kernels::cpu {

/// Each result is the product of a window of the source with some taps of the filters.
struct ConvolutionPlan {
  struct Window {
    int64_t offset;  ///< Of its upper left corner in the source.
    int64_t result;  ///< The pixel that it computes.
  };

  /// Results that take the same taps.
  struct Phase {
    int64_t first_tap;  ///< An index into `taps`.
    Walk walk;
    std::vector<Window> windows;
  };

  PaddedImage source;
  std::vector<int64_t> taps;  ///< Their places in a filter, in the order in which the phases read them.
  std::vector<Phase> phases;

  /// The depth of the filters as a matrix, in words.
  int64_t depth() const { return std::ssize(taps) * source.words; }
};

ConvolutionPlan forward_plan(const ConvolutionShape& shape, int64_t per_word);

/// Its source is the output's gradient, which meets the filters flipped. With a stride, an input meets only
/// some of the taps, so there is a phase for each remainder of its coordinates.
ConvolutionPlan input_gradient_plan(const ConvolutionShape& shape, int64_t per_word);

}  // namespace braid::kernels::cpu
