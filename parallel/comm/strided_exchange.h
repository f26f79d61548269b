// An exchange of tensors that need not be contiguous.
#pragma once

#include <optional>

#include "parallel/comm/communicator.h"

namespace braid::parallel {

/// Contiguous views are sent and filled where they lie. The others go through packed copies, which the
/// constructor allocates, so that starting the exchange needs no memory.
class StridedExchange {
 public:
  /// The copies are laid back to back in `room`, if that is given: a flat tensor of their type, with at least
  /// `packed_elements` elements, which no other exchange may use until this one has ended.
  StridedExchange(std::vector<Message> sends, std::vector<Message> receives,
                  const std::optional<at::Tensor>& room = std::nullopt);

  static int64_t packed_elements(const std::vector<Message>& sends, const std::vector<Message>& receives);

  Work start(Communicator& group) &&;

 private:
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::vector<std::pair<at::Tensor, at::Tensor>>
      unpacked_;  // Each view, with the copy that it is filled from.
};

}  // namespace braid::parallel
