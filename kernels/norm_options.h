// The options of LayerNorm and RMSNorm.
#pragma once

namespace braid {

struct NormOptions {
  bool centered = true;  ///< LayerNorm subtracts the mean; RMSNorm does not.
  double epsilon = 1e-5;
};

}  // namespace braid
