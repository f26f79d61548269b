#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/plan/layout.h"

namespace braid::runtime {

/// Starts to sum the `held` gradient of a tied bucket over the stages that use it. `group` is the rank's
/// `tied_group`. Every copy of an element gets the same bits, so the weight's copies stay equal.
parallel::Work reduce_tied_gradient(const parallel::Layout& layout, int bucket,
                                    parallel::MeshCoordinate place, const at::Tensor& held,
                                    parallel::Communicator& group);

}  // namespace braid::runtime
