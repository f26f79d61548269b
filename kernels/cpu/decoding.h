// The CPU's kernels for generating text, which runs the model on one position at a time.
#pragma once

#include "kernels/kernels.h"

namespace braid::kernels {

/// For fp32 or fp64. Their product of one row and a weight reads the weight once, where it lies. The tuned
/// kernels would first pack it, which only many rows repay.
const Kernels& cpu_decoding_kernels(Precision precision);

}  // namespace braid::kernels
