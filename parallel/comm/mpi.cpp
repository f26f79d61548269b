#include <mpi.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "parallel/comm/transports.h"
#include "support/stopwatch.h"

namespace braid::parallel {
namespace {

using namespace std::chrono_literals;

constexpr int failure_tag = channel_count;  // The tags before it are the channels'.

std::string describe(int code) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return text.data();
}

void check(int code, const char* action) {
  if (code != MPI_SUCCESS) {
    throw failure("MPI could not {}: {}", action, describe(code));
  }
}

class Mpi final : public MpiWire {
 public:
  Mpi() {
    int granted = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted), "start");
    if (granted < MPI_THREAD_SERIALIZED) {
      throw failure("this MPI cannot be called from a second thread, which Braid needs");
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  // A synchronous send, so that a program that relies on MPI's buffering hangs here as it would on NCCL.
  void send(Channel channel, int peer, std::span<const std::byte> bytes) override {
    Posted& message = posted_[channel].emplace_back(Posted{.peer = peer});
    check(MPI_Issend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, static_cast<int>(channel),
                     MPI_COMM_WORLD, &message.request),
          "send");
  }

  void receive(Channel channel, int peer, std::span<std::byte> bytes) override {
    Posted& message =
        posted_[channel].emplace_back(Posted{.peer = peer, .expected_bytes = static_cast<int>(bytes.size())});
    check(MPI_Irecv(bytes.data(), message.expected_bytes, MPI_BYTE, peer, static_cast<int>(channel),
                    MPI_COMM_WORLD, &message.request),
          "receive");
  }

  bool progress(Channel channel) override {
    std::vector<Posted>& posted = posted_[channel];
    while (!posted.empty() && has_ended(posted.back())) {
      posted.pop_back();
    }
    return posted.empty();
  }

  void close() override { MPI_Finalize(); }

  void abort(ExitStatus status, const std::function<void()>& report) override {
    const std::scoped_lock lock(mutex);
    for (int peer = rank_ + 1; peer < size_; ++peer) {
      MPI_Request notice = MPI_REQUEST_NULL;
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, failure_tag, MPI_COMM_WORLD, &notice);
      MPI_Request_free(&notice);
    }
    // Give way to a lower rank that has failed too, for as long as it needs to stop the job.
    int outranked = 0;
    for (const Stopwatch waited; waited.seconds() < (outranked != 0 ? 3 : 0.3);
         std::this_thread::sleep_for(1ms)) {
      MPI_Iprobe(MPI_ANY_SOURCE, failure_tag, MPI_COMM_WORLD, &outranked, MPI_STATUS_IGNORE);
    }
    report();
    MPI_Abort(MPI_COMM_WORLD, static_cast<int>(status));
    std::_Exit(static_cast<int>(status));
  }

 private:
  struct Posted {
    MPI_Request request = MPI_REQUEST_NULL;
    int peer = 0;
    int expected_bytes = 0;  // Zero for a send.
  };

  bool has_ended(Posted& message) const {
    int ended = 0;
    MPI_Status status;
    const int code = MPI_Test(&message.request, &ended, &status);
    int kind = MPI_SUCCESS;
    MPI_Error_class(code, &kind);
    if (kind == MPI_ERR_TRUNCATE) {
      size_mismatch(message.peer, rank_, message.expected_bytes);
    }
    if (kind != MPI_SUCCESS) {
      throw PeerFailure(fmt::format("lost contact with rank {}: {}", message.peer, describe(code)));
    }
    if (ended != 0 && message.expected_bytes > 0) {
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      if (bytes != message.expected_bytes) {
        size_mismatch(message.peer, rank_, message.expected_bytes);
      }
    }
    return ended != 0;
  }

  int rank_ = 0;
  int size_ = 1;
  ByChannel<std::vector<Posted>> posted_;
};

}  // namespace

std::shared_ptr<MpiWire> connect_mpi() { return std::make_shared<Mpi>(); }

}  // namespace braid::parallel
