// Checks for those of LibTorch's operators that trust their arguments, and would crash on wrong ones.
#pragma once

#include <ATen/core/operator_name.h>
#include <ATen/core/stack.h>

namespace braid::models {

/// Throws bad input unless the operator can take these arguments, which have its schema's types.
using ArgumentCheck = void (*)(const torch::jit::Stack&);

/// Null if the operator needs none.
ArgumentCheck argument_check(const c10::OperatorName& op);

}  // namespace braid::models
