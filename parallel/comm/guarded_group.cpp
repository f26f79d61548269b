#include "parallel/comm/guarded_group.h"

#include <algorithm>

#include "parallel/comm/agreement.h"

namespace braid::parallel {

std::vector<int> GuardedGroup::declining_ranks(bool declines) {
  const at::Tensor flags = small_host_tensor(size(), at::kByte);
  flags.data_ptr<uint8_t>()[rank()] = declines ? 1 : 0;
  if (partners_.empty()) {
    group_.all_gather(flags).wait();
  } else {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int partner : partners_) {
      sends.push_back({partner, flags.narrow(0, rank(), 1)});
      receives.push_back({partner, flags.narrow(0, partner, 1)});
    }
    group_.exchange(sends, receives).wait();
  }
  std::vector<int> ranks;
  for (int member = 0; member < size(); ++member) {
    if (flags.data_ptr<uint8_t>()[member] != 0) {
      ranks.push_back(member);
    }
  }
  return ranks;
}

void GuardedGroup::confirm() {
  for (GuardedGroup* delegate : delegates_) {
    delegate->confirm();
  }
  if (!delegates_.empty() || declining_ranks(/*declines=*/false).empty()) {
    return;
  }
  if (outer_ != nullptr) {
    outer_->decline();
  }
  throw TransferDeclined();
}

void GuardedGroup::decline() {
  declining_ranks(/*declines=*/true);
  if (outer_ != nullptr) {
    outer_->decline();
  }
}

Work GuardedGroup::all_reduce(const at::Tensor& data) {
  confirm();
  return group_.all_reduce(data);
}

Work GuardedGroup::reduce_scatter(const at::Tensor& data) {
  confirm();
  return group_.reduce_scatter(data);
}

Work GuardedGroup::all_gather(const at::Tensor& data) {
  confirm();
  return group_.all_gather(data);
}

Work GuardedGroup::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) {
  if (partners_.empty()) {
    confirm();
    return group_.exchange(sends, receives);
  }
  const std::vector<int> declining = declining_ranks(/*declines=*/false);
  if (declining.empty()) {
    return group_.exchange(sends, receives);
  }
  const auto with_the_others = [&](std::vector<Message> messages) {
    std::erase_if(messages,
                  [&](const Message& message) { return std::ranges::count(declining, message.peer) > 0; });
    return messages;
  };
  group_.exchange(with_the_others(sends), with_the_others(receives)).wait();
  throw TransferDeclined();
}

}  // namespace braid::parallel
