#include "parallel/comm/strided_exchange.h"

#include <ATen/ops/empty.h>

namespace braid::parallel {

StridedExchange::StridedExchange(std::vector<Message> sends, std::vector<Message> receives,
                                 const std::optional<at::Tensor>& room)
    : sends_(std::move(sends)), receives_(std::move(receives)) {
  int64_t used = 0;
  const auto packed_like = [&](const at::Tensor& view) {
    used += view.numel();
    return room ? room->slice(0, used - view.numel(), used).view(view.sizes())
                : at::empty(view.sizes(), view.options());
  };
  for (Message& message : sends_) {
    if (!message.data.is_contiguous()) {
      message.data = packed_like(message.data).copy_(message.data);
    }
  }
  for (Message& message : receives_) {
    if (!message.data.is_contiguous()) {
      message.data = unpacked_.emplace_back(message.data, packed_like(message.data)).second;
    }
  }
}

int64_t StridedExchange::packed_elements(const std::vector<Message>& sends,
                                         const std::vector<Message>& receives) {
  int64_t elements = 0;
  for (const auto* messages : {&sends, &receives}) {
    for (const Message& message : *messages) {
      elements += message.data.is_contiguous() ? 0 : message.data.numel();
    }
  }
  return elements;
}

Work StridedExchange::start(Communicator& group) && {
  return Work([transfer = group.exchange(sends_, receives_), unpacked = std::move(unpacked_)] {
    transfer.wait();
    for (const auto& [view, copy] : unpacked) {
      view.copy_(copy);
    }
  });
}

}  // namespace braid::parallel
