#include "parallel/comm/nccl/watchdog.h"

#include <condition_variable>
#include <mutex>
#include <vector>

#include "kernels/cuda/streams.h"

namespace braid {
namespace {

using namespace std::chrono_literals;

constexpr auto poll_period = 50ms;

// How long a call or an abort may take, once the rank has failed, before it counts as stuck.
constexpr auto patience = 5s;

std::exception_ptr error_for(ncclResult_t result, const char* action) {
  const std::string detail = ncclGetLastError(nullptr);
  const std::string message =
      fmt::format("NCCL could not {}: {}{}. NCCL_DEBUG=INFO shows more", action, ncclGetErrorString(result),
                  detail.empty() ? "" : " (" + detail + ")");
  if (result == ncclRemoteError) return std::make_exception_ptr(PeerFailure(message));
  return std::make_exception_ptr(failure("{}", message));
}

}  // namespace

// What the thread needs, which may outlive the watchdog.
class NcclWatchdog::Shared {
 public:
  void run() {
    std::unique_lock lock(mutex);
    while (!wake.wait_for(lock, poll_period, [this] { return stopping || error; })) poll();
    if (!error) return;
    const std::vector<ncclComm_t> doomed = std::exchange(communicators, {});
    lock.unlock();

    // NCCL wants no call in progress during an abort. But one that is stuck is ended by nothing else.
    const std::unique_lock between_calls(calling, patience);
    // One at a time, the first abort would wait for a kernel that only the second can end.
    ncclGroupStart();
    for (ncclComm_t communicator : doomed) ncclCommAbort(communicator);
    ncclGroupEnd();
  }

  void fail(const std::exception_ptr& cause) {
    const std::scoped_lock lock(mutex);
    if (!error) error = cause;
    wake.notify_one();
  }

  std::timed_mutex calling;
  std::mutex mutex;  // For all that follows.
  std::condition_variable wake;
  std::vector<ncclComm_t> communicators;
  std::exception_ptr error;
  bool stopping = false;

 private:
  void poll() {
    for (ncclComm_t communicator : communicators) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = ncclCommGetAsyncError(communicator, &state);
      if (asked != ncclSuccess) state = asked;
      if (!error && state != ncclSuccess && state != ncclInProgress) {
        error = error_for(state, "finish a transfer");
      }
    }
  }
};

NcclWatchdog::NcclWatchdog() : shared_(std::make_shared<Shared>()) {
  int device = 0;
  cuda::check(cudaGetDevice(&device), "find the current GPU");
  std::packaged_task<void()> task([shared = shared_, device] {
    cudaSetDevice(device);  // A new thread starts on the first GPU, and would open a context there.
    shared->run();
  });
  ended_ = task.get_future();
  thread_ = std::thread(std::move(task));
}

NcclWatchdog::~NcclWatchdog() {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->wake.notify_one();
  // An abort can itself wait for peers, and they are stopped only once this rank has told why it failed.
  ended_.wait_for(2 * patience) == std::future_status::ready ? thread_.join() : thread_.detach();
}

void NcclWatchdog::watch(ncclComm_t communicator) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->communicators.push_back(communicator);
}

void NcclWatchdog::destroy(ncclComm_t communicator) {
  {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->error) return;
    std::erase(shared_->communicators, communicator);
  }
  if (const ncclResult_t result = ncclCommDestroy(communicator); result != ncclSuccess) {
    shared_->fail(error_for(result, "disconnect"));
  }
}

void NcclWatchdog::call(const char* action, c10::function_ref<ncclResult_t()> calls) {
  // Only an abort ever holds this lock against the rank, and it starts after the error is set.
  const std::unique_lock calling(shared_->calling, std::try_to_lock);
  throw_if_failed();
  if (const ncclResult_t result = calls(); result != ncclSuccess) shared_->fail(error_for(result, action));
  throw_if_failed();
}

void NcclWatchdog::fail(const Error& error) { shared_->fail(std::make_exception_ptr(error)); }

void NcclWatchdog::throw_if_failed() const {
  const std::scoped_lock lock(shared_->mutex);
  if (shared_->error) std::rethrow_exception(shared_->error);
}

}  // namespace braid
