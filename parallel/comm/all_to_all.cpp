#include "parallel/comm/all_to_all.h"

#include "support/error.h"

namespace braid::parallel {

Work all_to_all(Communicator& group, const std::vector<at::Tensor>& outgoing,
                const std::vector<at::Tensor>& incoming) {
  const int own = group.rank();
  if (std::ssize(outgoing) != group.size() || std::ssize(incoming) != group.size()) {
    throw failure("an all-to-all among {} ranks was given {} parts to send and {} to receive", group.size(),
                  outgoing.size(), incoming.size());
  }
  incoming[own].flatten().copy_(outgoing[own].flatten());
  // Each rank starts with the one after it, so that they do not all send to the same one first.
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int distance = 1; distance < group.size(); ++distance) {
    if (const int peer = (own + distance) % group.size(); outgoing[peer].numel() > 0) {
      sends.push_back({peer, outgoing[peer]});
    }
    if (const int peer = (own + group.size() - distance) % group.size(); incoming[peer].numel() > 0) {
      receives.push_back({peer, incoming[peer]});
    }
  }
  return group.exchange(sends, receives);
}

}  // namespace braid::parallel
