#include "parallel/comm/device_groups.h"

namespace braid {
namespace {

using at::Tensor;

std::vector<Message> on_host(std::vector<Message> messages) {
  for (Message& message : messages) message.data = message.data.cpu();
  return messages;
}

class StagedGroup final : public Communicator {
 public:
  explicit StagedGroup(std::unique_ptr<Communicator> host) : host_(std::move(host)) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }

  Pending all_reduce(const Tensor& data) override { return staged(&Communicator::all_reduce, data); }
  Pending reduce_scatter(const Tensor& data) override { return staged(&Communicator::reduce_scatter, data); }
  Pending all_gather(const Tensor& data) override { return staged(&Communicator::all_gather, data); }

  Pending exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    const std::vector<Message> copies = on_host(receives);
    return Pending([=, transfer = host_->exchange(on_host(sends), copies)] {
      transfer.wait();
      for (size_t i = 0; i < copies.size(); ++i) receives[i].data.copy_(copies[i].data);
    });
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    return staged_group(host_->subgroup(ranks));
  }

  std::unique_ptr<Communicator> in_lane(Lane lane) override { return host_->in_lane(lane); }

 private:
  Pending staged(Pending (Communicator::*collective)(const Tensor&), const Tensor& data) {
    const Tensor copy = data.cpu();
    return Pending([=, transfer = (*host_.*collective)(copy)] {
      transfer.wait();
      data.copy_(copy);
    });
  }

  std::unique_ptr<Communicator> host_;
};

}  // namespace

std::unique_ptr<Communicator> staged_group(std::unique_ptr<Communicator> host) {
  return std::make_unique<StagedGroup>(std::move(host));
}

}  // namespace braid
