// The collectives and exchanges, as NCCL's calls.
#include <ATen/ops/full.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "parallel/comm/agreement.h"
#include "parallel/comm/argument_checks.h"
#include "parallel/comm/device_groups.h"
#include "parallel/comm/nccl/session.h"
#include "support/error.h"
#include "support/machine.h"
#include "support/units.h"

namespace braid::parallel {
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
  require_contiguous_buffer(data);
  if (data.is_cpu()) {
    throw failure("one exchange holds tensors on both the CPU and the GPU");
  }
  return data;
}

double timeout_seconds() {
  const std::string text = environment_variable("BRAID_NCCL_TIMEOUT").value_or("10m");
  if (const auto seconds = parse_duration(text)) {
    return *seconds;
  }
  throw bad_input(R"(BRAID_NCCL_TIMEOUT is "{}", but must be a time with its unit, such as 90s or 30m)",
                  text);
}

class NcclGroup final : public Communicator {
 public:
  // `members` are the job's numbers for the ranks of `host`.
  NcclGroup(std::unique_ptr<Communicator> host, std::shared_ptr<NcclSession> session,
            std::vector<int> members, double timeout_seconds)
      : host_(std::move(host)),
        session_(std::move(session)),
        members_(std::move(members)),
        timeout_seconds_(timeout_seconds) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }

  Work all_reduce(const Tensor& data) override {
    if (data.is_cpu()) {
      return host().all_reduce(data);
    }
    return start(task("finish an all-reduce"), {checked(data)},
                 [&](ncclComm_t communicator, cudaStream_t stream) {
                   return ncclAllReduce(data.data_ptr(), data.data_ptr(), data.numel(), type_of(data),
                                        ncclSum, communicator, stream);
                 });
  }

  // These two are in place exactly when the part lies at the rank's offset in the whole.
  Work reduce_scatter(const Tensor& data) override {
    if (data.is_cpu()) {
      return host().reduce_scatter(data);
    }
    const Tensor mine = own_part(data);
    return start(task("finish a reduce-scatter"), {data}, [&](ncclComm_t communicator, cudaStream_t stream) {
      return ncclReduceScatter(data.data_ptr(), mine.data_ptr(), mine.numel(), type_of(data), ncclSum,
                               communicator, stream);
    });
  }

  Work all_gather(const Tensor& data) override {
    if (data.is_cpu()) {
      return host().all_gather(data);
    }
    const Tensor mine = own_part(data);
    return start(task("finish an all-gather"), {data}, [&](ncclComm_t communicator, cudaStream_t stream) {
      return ncclAllGather(mine.data_ptr(), data.data_ptr(), mine.numel(), type_of(data), communicator,
                           stream);
    });
  }

  Work exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    const auto on_cpu = [](const Message& message) { return message.data.is_cpu(); };
    if (std::ranges::all_of(sends, on_cpu) && std::ranges::all_of(receives, on_cpu)) {
      return host().exchange(sends, receives);
    }
    std::vector<Tensor> buffers;
    std::vector<PointToPoint> calls;
    NcclTask exchanging{"finish an exchange", {members_[rank()]}, timeout_seconds_};
    for (const auto* messages : {&sends, &receives}) {
      for (const auto& [peer, data] : *messages) {
        require_other_rank(peer, rank());
        if (data.numel() == 0) {
          continue;
        }
        buffers.push_back(checked(data));
        exchanging.ranks.push_back(members_.at(peer));
        calls.push_back({.outgoing = messages == &sends,
                         .peer = peer,
                         .data = data.data_ptr(),
                         .count = static_cast<size_t>(data.numel()),
                         .type = type_of(data)});
      }
    }
    return start(std::move(exchanging), std::move(buffers),
                 [&](ncclComm_t communicator, cudaStream_t stream) {
                   return call_as_group(calls, communicator, stream);
                 });
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int rank) { return members_.at(rank); });
    auto group = std::make_unique<NcclGroup>(host().subgroup(ranks), session_, members, timeout_seconds_);
    // An exchange involves only some of the ranks, and so could not connect them.
    if (ranks.size() > 1) {
      group->connect();
    }
    return group;
  }

  std::unique_ptr<Communicator> on_channel(Channel channel) override { return host_->on_channel(channel); }

 private:
  struct PointToPoint {
    bool outgoing;
    int peer;
    void* data;
    size_t count;
    ncclDataType_t type;
  };

  // Posted one by one, a send would wait for a receive that is queued behind the peer's own send.
  static ncclResult_t call_as_group(const std::vector<PointToPoint>& calls, ncclComm_t communicator,
                                    cudaStream_t stream) {
    ncclResult_t result = ncclGroupStart();
    for (const auto& [outgoing, peer, data, count, type] : calls) {
      if (result != ncclSuccess) {
        break;
      }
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

  NcclTask task(const char* action) const { return {action, members_, timeout_seconds_}; }

  // The first rank makes the identifier by which the others find it.
  void connect() {
    if (communicator_) {
      return;
    }
    ncclUniqueId id{};
    const std::string bytes = ask_first_rank(host(), [&] {
      session_->call(task("find a network interface"), [&] { return ncclGetUniqueId(&id); });
      return std::string(reinterpret_cast<const char*>(&id), sizeof(id));
    });
    std::memcpy(&id, bytes.data(), sizeof(id));
    communicator_ = session_->join(id, {host_->rank(), host_->size()}, task("connect the GPUs"));
  }

  Tensor own_part(const Tensor& data) const {
    require_equal_parts(data, size());
    const int64_t part = data.numel() / size();
    return checked(data).view(-1).narrow(0, rank() * part, part);
  }

  template <class Calls>
  Work start(NcclTask task, std::vector<Tensor> buffers, const Calls& calls) {
    if (buffers.empty() || buffers.front().numel() == 0) {
      return {};
    }
    connect();
    const int64_t ticket = session_->start(std::move(task), std::move(buffers), [&](cudaStream_t stream) {
      return calls(communicator_.get(), stream);
    });
    return Work([session = session_, ticket] { session->wait(ticket); });
  }

  std::unique_ptr<Communicator> host_;
  std::shared_ptr<NcclSession> session_;
  std::vector<int> members_;
  double timeout_seconds_;
  NcclSession::Handle communicator_;
};

// Where peer-to-peer transfers are broken, as PCIe's access control can leave them, NCCL hangs or sums
// wrongly.
void check_known_sums(Communicator& group, at::Device device) {
  constexpr int period = 7;  // Keeps the sums of any number of ranks exact.
  int expected = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    expected += 1 + rank % period;
  }
  bool is_right = true;
  for (const int64_t count : {int64_t{1}, 64 * kibibyte}) {
    const Tensor data = at::full({count}, 1 + group.rank() % period, at::device(device).dtype(at::kFloat));
    group.all_reduce(data).wait();
    is_right = data.cpu().eq(expected).all().item<bool>() && is_right;
  }
  with_synced_errors(group, [&] {
    if (is_right) {
      return;
    }
    throw failure(
        "NCCL gave a wrong sum in a test of the links between the GPUs. If they share a machine, its "
        "peer-to-peer transfers may be broken: try NCCL_P2P_DISABLE=1");
  });
}

}  // namespace

std::unique_ptr<Communicator> nccl_group(std::unique_ptr<Communicator> host, at::Device device) {
  double timeout = 0;
  with_synced_errors(*host, [&] { timeout = timeout_seconds(); });
  const auto session = std::make_shared<NcclSession>();
  std::vector<int> everyone(host->size());
  std::iota(everyone.begin(), everyone.end(), 0);
  if (host->size() > 1) {
    NcclGroup temporary(host->subgroup(everyone), session, everyone, timeout);
    check_known_sums(temporary, device);
  }
  return std::make_unique<NcclGroup>(std::move(host), session, everyone, timeout);
}

}  // namespace braid::parallel
