// The collectives and exchanges, as NCCL's calls.
#include <algorithm>
#include <cstring>

#include "parallel/comm/agreement.h"
#include "parallel/comm/device_groups.h"
#include "parallel/comm/nccl/session.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

ncclDataType_t type_of(const Tensor& data) {
  switch (data.scalar_type()) {
    case at::kDouble:
      return ncclFloat64;
    case at::kFloat:
      return ncclFloat32;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kHalf:
      return ncclFloat16;
    case at::kLong:
      return ncclInt64;
    case at::kInt:
      return ncclInt32;
    case at::kByte:
      return ncclUint8;
    default:
      throw failure("cannot transfer tensors of type {}", c10::toString(data.scalar_type()));
  }
}

Tensor checked(const Tensor& data) {
  if (!data.is_contiguous()) throw failure("a tensor to be transferred is not contiguous");
  if (data.is_cpu()) throw failure("one exchange holds tensors on both the CPU and the GPU");
  return data;
}

// The first rank makes the identifier by which the others find it.
ncclUniqueId agree_on_id(Communicator& host, NcclSession& session) {
  ncclUniqueId id{};
  const std::string bytes = ask_first_rank(host, [&] {
    session.call("find a network interface", [&] { return ncclGetUniqueId(&id); });
    return std::string(reinterpret_cast<const char*>(&id), sizeof(id));
  });
  std::memcpy(&id, bytes.data(), sizeof(id));
  return id;
}

class NcclGroup final : public Communicator {
 public:
  // A group of the same ranks may lend its `communicator`. A group of one seldom needs any.
  NcclGroup(std::unique_ptr<Communicator> host, std::shared_ptr<NcclSession> session,
            NcclSession::Handle communicator)
      : host_(std::move(host)), session_(std::move(session)), communicator_(std::move(communicator)) {
    if (host_->size() > 1) connect();
  }

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }

  Pending all_reduce(const Tensor& data) override {
    if (data.is_cpu()) return host().all_reduce(data);
    return start({checked(data)}, [&](ncclComm_t communicator, cudaStream_t stream) {
      return ncclAllReduce(data.data_ptr(), data.data_ptr(), data.numel(), type_of(data), ncclSum,
                           communicator, stream);
    });
  }

  // These two are in place exactly when the part lies at the rank's offset in the whole.
  Pending reduce_scatter(const Tensor& data) override {
    if (data.is_cpu()) return host().reduce_scatter(data);
    const Tensor mine = own_part(data);
    return start({data}, [&](ncclComm_t communicator, cudaStream_t stream) {
      return ncclReduceScatter(data.data_ptr(), mine.data_ptr(), mine.numel(), type_of(data), ncclSum,
                               communicator, stream);
    });
  }

  Pending all_gather(const Tensor& data) override {
    if (data.is_cpu()) return host().all_gather(data);
    const Tensor mine = own_part(data);
    return start({data}, [&](ncclComm_t communicator, cudaStream_t stream) {
      return ncclAllGather(mine.data_ptr(), data.data_ptr(), mine.numel(), type_of(data), communicator,
                           stream);
    });
  }

  Pending exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    const auto on_cpu = [](const Message& message) { return message.data.is_cpu(); };
    if (std::ranges::all_of(sends, on_cpu) && std::ranges::all_of(receives, on_cpu)) {
      return host().exchange(sends, receives);
    }
    std::vector<Tensor> buffers;
    std::vector<Post> posts;
    for (const auto* messages : {&sends, &receives}) {
      for (const auto& [peer, data] : *messages) {
        if (peer == rank()) throw failure("rank {} named itself as its peer", rank());
        if (data.numel() == 0) continue;
        buffers.push_back(checked(data));
        posts.push_back(
            {messages == &sends, peer, data.data_ptr(), static_cast<size_t>(data.numel()), type_of(data)});
      }
    }
    return start(std::move(buffers), [&](ncclComm_t communicator, cudaStream_t stream) {
      return post_together(posts, communicator, stream);
    });
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    const bool is_whole = std::ssize(ranks) == size() && std::ranges::is_sorted(ranks);
    return std::make_unique<NcclGroup>(host().subgroup(ranks), session_, is_whole ? communicator_ : nullptr);
  }

  std::unique_ptr<Communicator> in_lane(Lane lane) override { return host_->in_lane(lane); }

 private:
  struct Post {
    bool outgoing;
    int peer;
    void* data;
    size_t count;
    ncclDataType_t type;
  };

  // Posted one by one, a send would wait for a receive that is queued behind the peer's own send.
  static ncclResult_t post_together(const std::vector<Post>& posts, ncclComm_t communicator,
                                    cudaStream_t stream) {
    ncclResult_t result = ncclGroupStart();
    for (const auto& [outgoing, peer, data, count, type] : posts) {
      if (result != ncclSuccess) break;
      result = outgoing ? ncclSend(data, count, type, peer, communicator, stream)
                        : ncclRecv(data, count, type, peer, communicator, stream);
    }
    const ncclResult_t ending = ncclGroupEnd();
    return result != ncclSuccess ? result : ending;
  }

  // An aborted transfer leaves garbage in its buffers. Ranks agree before they act on any result, so checking
  // here keeps that garbage out of the metrics and the checkpoints.
  Communicator& host() {
    session_->throw_if_failed();
    return *host_;
  }

  void connect() {
    if (!communicator_) {
      communicator_ = session_->join(agree_on_id(host(), *session_), {host_->rank(), host_->size()});
    }
  }

  Tensor own_part(const Tensor& data) const {
    if (data.numel() % size() != 0) {
      throw failure("{} elements do not divide among {} ranks", data.numel(), size());
    }
    const int64_t part = data.numel() / size();
    return checked(data).view(-1).narrow(0, rank() * part, part);
  }

  template <class Calls>
  Pending start(std::vector<Tensor> buffers, const Calls& calls) {
    if (buffers.empty() || buffers.front().numel() == 0) return {};
    connect();
    const int64_t ticket = session_->start(
        std::move(buffers), [&](cudaStream_t stream) { return calls(communicator_.get(), stream); });
    return Pending([session = session_, ticket] { session->wait(ticket); });
  }

  std::unique_ptr<Communicator> host_;
  std::shared_ptr<NcclSession> session_;
  NcclSession::Handle communicator_;
};

}  // namespace

std::unique_ptr<Communicator> nccl_group(std::unique_ptr<Communicator> host) {
  return std::make_unique<NcclGroup>(std::move(host), std::make_shared<NcclSession>(), nullptr);
}

}  // namespace braid
