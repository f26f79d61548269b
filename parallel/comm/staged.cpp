#include "parallel/comm/device_groups.h"

namespace braid::parallel {
namespace {

using at::Tensor;

std::vector<Message> on_host(std::vector<Message> messages) {
  for (Message& message : messages) {
    message.data = message.data.cpu();
  }
  return messages;
}

class StagedGroup final : public Communicator {
 public:
  explicit StagedGroup(std::unique_ptr<Communicator> host) : host_(std::move(host)) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }

  Work all_reduce(const Tensor& data) override { return staged(&Communicator::all_reduce, data); }
  Work reduce_scatter(const Tensor& data) override { return staged(&Communicator::reduce_scatter, data); }
  Work all_gather(const Tensor& data) override { return staged(&Communicator::all_gather, data); }

  Work exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    const std::vector<Message> copies = on_host(receives);
    return Work([=, transfer = host_->exchange(on_host(sends), copies)] {
      transfer.wait();
      for (size_t i = 0; i < copies.size(); ++i) {
        receives[i].data.copy_(copies[i].data);
      }
    });
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    return staged_group(host_->subgroup(ranks));
  }

  std::unique_ptr<Communicator> on_channel(Channel channel) override { return host_->on_channel(channel); }

 private:
  Work staged(Work (Communicator::*collective)(const Tensor&), const Tensor& data) {
    const Tensor copy = data.cpu();
    return Work([=, transfer = (*host_.*collective)(copy)] {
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

}  // namespace braid::parallel
