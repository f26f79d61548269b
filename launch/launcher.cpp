#include "launch/launcher.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <deque>
#include <filesystem>

#include "launch/channel.h"
#include "support/error.h"
#include "support/files.h"
#include "support/signals.h"

namespace braid {
namespace {

// How long a worker that has lost a peer is not believed to be the first to fail.
constexpr int grace_milliseconds = 2000;

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

class Worker {
 public:
  Worker(int rank, int ranks, std::vector<std::string> command) : rank_(rank) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) throw cannot_start();
    channel_ = Channel(ends[0]);
    ::setenv(rank_variable, std::to_string(rank).c_str(), 1);
    ::setenv(world_variable, std::to_string(ranks).c_str(), 1);
    ::setenv(channel_variable, std::to_string(ends[1]).c_str(), 1);
    const std::vector<char*> argv = pointers_to(command);
    const pid_t launcher = ::getpid();
    process_ = ::fork();
    if (process_ < 0) throw cannot_start();
    if (process_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::fcntl(ends[1], F_SETFD, 0);
      if (rank != 0) ::dup2(::open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
      if (::getppid() == launcher) ::execv(argv[0], argv.data());
      ::_exit(127);
    }
    ::close(ends[1]);
  }

  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    if (running()) {
      ::kill(process_, SIGKILL);
      ::waitpid(process_, nullptr, 0);
    }
    ::close(channel_.descriptor());
  }

  bool running() const { return process_ > 0; }
  const Channel& channel() const { return channel_; }
  const std::string& address() const { return address_; }
  bool blames_peer() const { return last_words_ && last_words_->kind == Channel::Kind::consequence; }

  int fatal_signal() const { return fatal_signal_; }

  void signal(int number) const {
    if (running()) ::kill(process_, number);
  }

  // Takes the worker's next note. Its channel closes when it ends; if it failed, this gives the error.
  std::optional<Error> listen() {
    if (auto note = channel_.receive()) {
      if (note->kind == Channel::Kind::address) {
        address_ = note->text;
      } else {
        last_words_ = std::move(note);
      }
      return std::nullopt;
    }
    int status = 0;
    ::waitpid(std::exchange(process_, 0), &status, 0);
    if (WIFSIGNALED(status)) {
      fatal_signal_ = WTERMSIG(status);
      const char* hint = WTERMSIG(status) == SIGKILL
                             ? "; if you did not kill it, the system may have run out of memory"
                             : "";
      return failure("rank {} was killed by signal {} ({}){}", rank_, WTERMSIG(status),
                     ::strsignal(WTERMSIG(status)), hint);
    }
    if (WEXITSTATUS(status) == 0) return std::nullopt;
    if (last_words_) return Error(static_cast<ExitStatus>(WEXITSTATUS(status)), last_words_->text);
    // It has stopped on a signal, and there is no more to say than the first rank has.
    if (WEXITSTATUS(status) > static_cast<int>(status_after(0))) {
      return Error(static_cast<ExitStatus>(WEXITSTATUS(status)), "");
    }
    return failure("rank {} exited with status {}", rank_, WEXITSTATUS(status));
  }

 private:
  Error cannot_start() const { return failure("cannot start rank {}: {}", rank_, system_reason()); }

  int rank_;
  pid_t process_ = 0;
  int fatal_signal_ = 0;
  Channel channel_{-1};
  std::string address_;
  std::optional<Channel::Note> last_words_;
};

// The running workers that have something to say. There are none if `timeout` passes, or a signal comes,
// first.
std::vector<Worker*> wait_for_news(std::deque<Worker>& workers, int timeout) {
  std::vector<pollfd> watched;
  watched.reserve(workers.size() + 1);
  for (const Worker& worker : workers) {
    watched.push_back({worker.running() ? worker.channel().descriptor() : -1, POLLIN, 0});
  }
  watched.push_back({stop_descriptor(), POLLIN, 0});
  while (::poll(watched.data(), watched.size(), timeout) < 0) {
    if (errno != EINTR) throw failure("cannot watch the ranks: {}", system_reason());
  }
  if (eventfd_t count = 0; watched.back().revents != 0) {
    ::eventfd_read(stop_descriptor(), &count);
    if (const auto request = stop_request()) {
      for (const Worker& worker : workers) worker.signal(request->signal);
    }
  }
  std::vector<Worker*> ready;
  for (size_t rank = 0; rank < workers.size(); ++rank) {
    if (watched[rank].revents != 0) ready.push_back(&workers[rank]);
  }
  return ready;
}

void introduce(const std::deque<Worker>& workers) {
  for (const Worker& listener : workers) {
    for (const Worker& speaker : workers) {
      listener.channel().send({Channel::Kind::address, speaker.address()});
    }
  }
}

}  // namespace

int launch_locally(int ranks, const std::vector<std::string>& arguments) {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  // Left to itself, NCCL has its ranks meet on an outside interface.
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
  catch_stop_signals();
  std::deque<Worker> workers;
  for (int rank = 0; rank < ranks; ++rank) workers.emplace_back(rank, ranks, command);

  bool introduced = false;
  std::optional<Error> consequence;
  while (std::ranges::any_of(workers, &Worker::running)) {
    const std::vector<Worker*> ready = wait_for_news(workers, consequence ? grace_milliseconds : -1);
    if (ready.empty() && consequence) break;
    for (Worker* worker : ready) {
      const std::optional<Error> error = worker->listen();
      // A job that keeps no checkpoints does not catch the signal.
      if (const auto request = stop_request(); request && request->signal == worker->fatal_signal()) {
        workers.clear();
        die_of(request->signal);
      }
      if (error && std::string_view(error->what()).empty()) return static_cast<int>(error->status());
      if (error && !worker->blames_peer()) throw Error(*error);
      if (!consequence) consequence = error;
    }
    if (!introduced && std::ranges::none_of(workers, &std::string::empty, &Worker::address)) {
      introduce(workers);
      introduced = true;
    }
  }
  if (consequence) throw Error(*consequence);
  return 0;
}

}  // namespace braid
