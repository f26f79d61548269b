// The options of LayerNorm and RMSNorm.
#pragma once

namespace braid {

struct NormOptions {
  bool centered = true;  ///< LayerNorm subtracts the mean; RMSNorm does not.
  double epsilon = 1e-5;
  double weight_offset = 0;  ///< Added to the weight, as in Gemma's 1 + w. The sum starts at 1.
};

}  // namespace braid
