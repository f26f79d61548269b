#include "parallel/comm/nccl/watchdog.h"

#include <fmt/format.h>

#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>

#include "support/rank_names.h"
#include "support/terminal.h"
#include "support/units.h"

namespace braid::parallel {
namespace {

using namespace std::chrono_literals;

constexpr auto poll_period = 50ms;

// How long a call or an abort may take, once the rank has failed, before it counts as stuck.
constexpr auto stuck_after = 5s;

std::exception_ptr error_for(ncclResult_t result, const char* action) {
  const std::string detail = ncclGetLastError(nullptr);
  const std::string message =
      fmt::format("NCCL could not {}: {}{}. NCCL_DEBUG=INFO shows more", action, ncclGetErrorString(result),
                  detail.empty() ? "" : " (" + detail + ")");
  if (result == ncclRemoteError) {
    return std::make_exception_ptr(PeerFailure(message));
  }
  return std::make_exception_ptr(failure("{}", message));
}

}  // namespace

// What the threads need, which may outlive the watchdog.
class NcclWatchdog::Shared {
 public:
  // It counts the watchdog's own periods, so that a job which is suspended as a whole does not time out.
  struct Timed {
    NcclTask task;
    std::chrono::duration<double> waited{};

    bool expires_in_this_period() { return (waited += poll_period).count() > task.timeout_seconds; }

    std::string timeout_message() const {
      return fmt::format(
          "NCCL could not {} among {} within {}. One of them has stopped, or their GPUs cannot reach each "
          "other: on one machine, try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO shows more, and "
          "BRAID_NCCL_TIMEOUT sets the limit",
          task.action, name_ranks(task.ranks), format_clock(task.timeout_seconds));
    }
  };

  // Makes the calls to the GPU, any of which may block for as long as a transfer is stalled.
  void follow_gpu() {
    for (bool is_last = false; !is_last;) {
      std::unique_lock lock(mutex);
      wake.wait_for(lock, poll_period, [this] { return stopping || (error && !communicators.empty()); });
      is_last = stopping;
      std::vector<ncclComm_t> to_abort;
      if (error) {
        to_abort.swap(communicators);
      }
      lock.unlock();
      if (!to_abort.empty()) {
        abort_all(to_abort);
      }
      while (!is_last && retire_oldest()) {
        // Each call retires one finished transfer.
      }
    }
  }

  // Never blocks. No abort ends the making of a communicator, and an abort can itself be stuck, so the
  // deadlines hold until the rank has seen its error.
  void keep_time() {
    std::unique_lock lock(mutex);
    const auto is_over = [this] { return stopping || is_noticed; };
    while (!wake.wait_for(lock, poll_period, is_over)) {
      look_for_errors();
      const std::optional<std::string> timeout_message = count_period();
      if (timeout_message && !error) {
        error = std::make_exception_ptr(failure("{}", *timeout_message));
      }
      if (error) {
        wake.notify_all();
      }
      if (!timeout_message) {
        continue;
      }
      if (wake.wait_for(lock, 2 * stuck_after, is_over)) {
        return;
      }
      tell_user(*timeout_message);
      std::_Exit(static_cast<int>(ExitStatus::failed));
    }
  }

  void fail(const std::exception_ptr& cause) {
    const std::scoped_lock lock(mutex);
    if (!error) {
      error = cause;
    }
    wake.notify_all();
  }

  ncclResult_t timed(const NcclTask& task, c10::function_ref<ncclResult_t()> calls) {
    std::unique_lock lock(mutex);
    call = Timed{task};
    lock.unlock();
    const ncclResult_t result = calls();
    lock.lock();
    call.reset();
    return result;
  }

  std::timed_mutex calling;
  std::mutex mutex;  // For all that follows.
  std::condition_variable wake;
  std::vector<ncclComm_t> communicators;
  std::deque<std::pair<Timed, std::shared_ptr<const kernels::cuda::Event>>> transfers;
  std::optional<Timed> call;
  std::exception_ptr error;
  bool is_noticed = false;
  bool stopping = false;

 private:
  void look_for_errors() {
    for (ncclComm_t communicator : communicators) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = ncclCommGetAsyncError(communicator, &state);
      if (asked != ncclSuccess) {
        state = asked;
      }
      if (!error && state != ncclSuccess && state != ncclInProgress) {
        error = error_for(state, "finish a transfer");
      }
    }
  }

  // Returns the message for whatever has now taken too long. A call may only be waiting behind a transfer, so
  // that comes first.
  std::optional<std::string> count_period() {
    for (Timed* oldest : {transfers.empty() ? nullptr : &transfers.front().first, call ? &*call : nullptr}) {
      if (oldest != nullptr && oldest->expires_in_this_period()) {
        return oldest->timeout_message();
      }
    }
    return std::nullopt;
  }

  // The event is queried, and destroyed, outside the lock.
  bool retire_oldest() {
    std::unique_lock lock(mutex);
    if (transfers.empty()) {
      return false;
    }
    const std::shared_ptr<const kernels::cuda::Event> ended = transfers.front().second;
    lock.unlock();
    if (!ended->is_reached()) {
      return false;
    }
    const std::scoped_lock again(mutex);
    transfers.pop_front();
    return true;
  }

  void abort_all(const std::vector<ncclComm_t>& to_abort) {
    // NCCL wants no call in progress during an abort. But one that is stuck is ended by nothing else.
    const std::unique_lock between_calls(calling, stuck_after);
    // One at a time, the first abort would wait for a kernel that only the second can end.
    ncclGroupStart();
    for (ncclComm_t communicator : to_abort) {
      ncclCommAbort(communicator);
    }
    ncclGroupEnd();
  }
};

NcclWatchdog::NcclWatchdog() : shared_(std::make_shared<Shared>()) {
  int device = 0;
  kernels::cuda::check(cudaGetDevice(&device), "find the current GPU");
  std::packaged_task<void()> task([shared = shared_, device] {
    cudaSetDevice(device);  // A new thread starts on the first GPU, and would open a context there.
    shared->follow_gpu();
  });
  ended_ = task.get_future();
  thread_ = std::thread(std::move(task));
  timekeeper_ = std::jthread([shared = shared_] { shared->keep_time(); });
}

NcclWatchdog::~NcclWatchdog() {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->wake.notify_all();
  // An abort can itself wait for peers, and they are stopped only once this rank has reported why it failed.
  if (ended_.wait_for(2 * stuck_after) == std::future_status::ready) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void NcclWatchdog::watch(ncclComm_t communicator) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->communicators.push_back(communicator);
}

void NcclWatchdog::destroy(ncclComm_t communicator, const NcclTask& task) {
  {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->error) {
      return;
    }
    std::erase(shared_->communicators, communicator);
  }
  const ncclResult_t result = shared_->timed(task, [&] { return ncclCommDestroy(communicator); });
  if (result != ncclSuccess) {
    shared_->fail(error_for(result, task.action));
  }
}

void NcclWatchdog::call(const NcclTask& task, c10::function_ref<ncclResult_t()> calls) {
  // Only an abort ever holds this lock against the rank, and it starts after the error is set.
  const std::unique_lock calling(shared_->calling, std::try_to_lock);
  throw_if_failed();
  const ncclResult_t result = shared_->timed(task, calls);
  if (result != ncclSuccess) {
    shared_->fail(error_for(result, task.action));
  }
  throw_if_failed();
}

void NcclWatchdog::expect(NcclTask task, std::shared_ptr<const kernels::cuda::Event> ended) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->transfers.emplace_back(Shared::Timed{std::move(task)}, std::move(ended));
}

void NcclWatchdog::fail(const Error& error) { shared_->fail(std::make_exception_ptr(error)); }

void NcclWatchdog::throw_if_failed() const {
  const std::scoped_lock lock(shared_->mutex);
  if (!shared_->error) {
    return;
  }
  shared_->is_noticed = true;
  shared_->wake.notify_all();
  std::rethrow_exception(shared_->error);
}

}  // namespace braid::parallel
