#include <ucp/api/ucp.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <thread>

#include "parallel/comm/transports.h"
#include "support/health.h"
#include "support/machine.h"

namespace braid::parallel {
namespace {

void check(ucs_status_t status, const char* action) {
  if (status != UCS_OK) {
    throw failure("UCX could not {}: {}", action, ucs_status_string(status));
  }
}

std::string chosen_transports() { return environment_variable("UCX_TLS").value_or(""); }

bool is_named(const char* transport) { return chosen_transports().find(transport) != std::string::npos; }

// UCX warns of any setting that none of the chosen transports reads.
bool may_share_memory() {
  return chosen_transports().starts_with('^') ||
         std::ranges::any_of(std::array{"all", "sm", "shm", "mm", "posix", "sysv", "xpmem"}, is_named);
}

void configure_shared_memory() {
  // Without this, UCX refuses shared memory to endpoints that report failures.
  ::setenv("UCX_MM_ERROR_HANDLING", "y", /*replace=*/0);
  // UCX looks at the room in /dev/shm as it starts and again as it allocates, and crashes on the private
  // memory that it takes if a neighbour has used the room up in between. So it is told once: a small /dev/shm
  // is left for System V segments, and running out is an error.
  const int most_ranks = std::max(16, static_cast<int>(std::thread::hardware_concurrency()));
  const bool uses_folder = is_named("posix") || !shared_memory_shortage(most_ranks);
  ::setenv("UCX_POSIX_SHM_MIN_SIZE", uses_folder ? "0" : "inf", /*replace=*/0);
  ::setenv("UCX_MM_ALLOC", "md", /*replace=*/0);
}

class Ucx final : public ProcessWire {
 public:
  explicit Ucx(const Bootstrap& bootstrap) {
    // Left to itself UCX listens on every interface.
    ::setenv("UCX_TLS", bootstrap.host.empty() ? "sm,self" : "sm,self,tcp", /*replace=*/0);
    if (!bootstrap.host.empty()) {
      ::setenv("UCX_NET_DEVICES", bootstrap.interface.c_str(), /*replace=*/0);
    }
    if (may_share_memory()) {
      configure_shared_memory();
    }
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    check(ucp_init(&features, nullptr, &context_), "start");
    const ucp_worker_params_t threading{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    check(ucp_worker_create(context_, &threading, &worker_), "make a worker");
    const RankAddresses ranks = bootstrap.exchange(own_address());
    rank_ = ranks.rank;
    for (const std::string& address : ranks.addresses) {
      connect(address);
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(endpoints_.size()); }

  // The send is synchronous, as NCCL's are.
  void send(Channel channel, int peer, std::span<const std::byte> bytes) override {
    const ucp_request_param_t options{.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    track(channel, {ucp_tag_send_sync_nbx(endpoints_[peer], bytes.data(), bytes.size(),
                                          tag_of(channel, rank_), &options),
                    peer, 0});
  }

  void receive(Channel channel, int peer, std::span<std::byte> bytes) override {
    const ucp_request_param_t options{.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    track(channel, {ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), tag_of(channel, peer),
                                     ~ucp_tag_t{0}, &options),
                    peer, bytes.size()});
  }

  bool progress(Channel channel) override {
    std::vector<Posted>& posted = posted_[channel];
    while (ucp_worker_progress(worker_) != 0) {
    }
    for (; !posted.empty() && has_ended(posted.back()); posted.pop_back()) {
      ucp_request_free(posted.back().request);
    }
    // A receive from a dead peer stays pending for ever, so only the endpoint's handler reports it.
    for (const Posted& message : posted) {
      if (peer_statuses_[message.peer] != UCS_OK && !has_ended(message)) {
        throw lost(message.peer, peer_statuses_[message.peer]);
      }
    }
    return posted.empty();
  }

  void close() override {
    ucp_worker_destroy(worker_);
    ucp_cleanup(context_);
  }

 private:
  struct Posted {
    void* request;
    int peer;
    size_t expected_bytes;  // Zero for a send.
  };

  static ucp_tag_t tag_of(Channel channel, int sender) {
    return static_cast<ucp_tag_t>(channel) << 32 | sender;
  }

  static PeerFailure lost(int peer, ucs_status_t status) {
    return PeerFailure(fmt::format("lost contact with rank {}: {}", peer, ucs_status_string(status)));
  }

  std::string own_address() const {
    ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(worker_, &attributes), "find its address");
    std::string address(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
    ucp_worker_release_address(worker_, attributes.address);
    return address;
  }

  void connect(const std::string& address) {
    const bool is_self = size() == rank_;
    ucp_ep_h& endpoint = endpoints_.emplace_back();
    ucs_status_t& peer_status = peer_statuses_.emplace_back(UCS_OK);
    if (is_self) {
      return;
    }
    const auto record = [](void* slot, ucp_ep_h /*endpoint*/, ucs_status_t status) {
      *static_cast<ucs_status_t*>(slot) = status;
    };
    const ucp_ep_params_t options{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = reinterpret_cast<const ucp_address_t*>(address.data()),
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = {record, &peer_status}};
    if (const ucs_status_t status = ucp_ep_create(worker_, &options, &endpoint); status != UCS_OK) {
      throw PeerFailure(
          fmt::format("UCX could not connect to rank {}: {}", size() - 1, ucs_status_string(status)));
    }
  }

  void track(Channel channel, const Posted& message) {
    if (UCS_PTR_IS_ERR(message.request)) {
      throw lost(message.peer, UCS_PTR_STATUS(message.request));
    }
    posted_[channel].push_back(message);
  }

  bool has_ended(const Posted& message) const {
    ucp_tag_recv_info_t received{};
    const ucs_status_t status = message.expected_bytes > 0
                                    ? ucp_tag_recv_request_test(message.request, &received)
                                    : ucp_request_check_status(message.request);
    if (status == UCS_INPROGRESS) {
      return false;
    }
    if (status != UCS_OK && status != UCS_ERR_MESSAGE_TRUNCATED) {
      throw lost(message.peer, status);
    }
    if (status != UCS_OK || received.length != message.expected_bytes) {
      size_mismatch(message.peer, rank_, message.expected_bytes);
    }
    return true;
  }

  int rank_ = 0;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  std::vector<ucp_ep_h> endpoints_;
  std::deque<ucs_status_t> peer_statuses_;  // By peer. UCX holds their addresses.
  ByChannel<std::vector<Posted>> posted_;
};

}  // namespace

std::shared_ptr<ProcessWire> connect_processes(const Bootstrap& bootstrap) {
  return std::make_shared<Ucx>(bootstrap);
}

}  // namespace braid::parallel
