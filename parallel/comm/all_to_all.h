// All-to-all with uneven sizes, on any transport.
#pragma once

#include "parallel/comm/communicator.h"

namespace braid::parallel {

/// Sends `outgoing[r]` to rank r of the group, and fills `incoming[r]` from it, as one transfer. Both ends of
/// a message must give it the same size, which may be zero. The tensors are contiguous, and on one device.
Work all_to_all(Communicator& group, const std::vector<at::Tensor>& outgoing,
                const std::vector<at::Tensor>& incoming);

}  // namespace braid::parallel
