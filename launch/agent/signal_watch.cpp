#include "launch/agent/signal_watch.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "launch/agent/process.h"
#include "support/signals.h"

namespace braid::launch {
namespace {

std::atomic<int> signal_pipe = -1;
std::atomic<int> keyboard_interrupts = 0;

// Only the terminal's interrupts are counted, as other senders often signal both a process and its group.
void write_to_pipe(int signal, siginfo_t* origin, void* /*context*/) {
  const int interrupted_errno = errno;
  const bool is_second_ctrl_c = signal == SIGINT && origin->si_code == SI_KERNEL && keyboard_interrupts++ > 0;
  const auto byte = static_cast<char>(is_second_ctrl_c ? 0 : signal);
  [[maybe_unused]] const ssize_t written = ::write(signal_pipe, &byte, 1);
  errno = interrupted_errno;
}

}  // namespace

// The pipe's write end is never closed, as a handler may be running on any thread.
Subscription watch_signals(EventLoop& loop, const std::function<void(int, bool)>& callback) {
  PipeEnds ends = make_pipe();
  ::fcntl(ends.writer.number(), F_SETFL, O_NONBLOCK);
  signal_pipe = ends.writer.release();
  // Unlike ignoring the signal, this is not inherited.
  std::signal(SIGPIPE, [](int /*signal*/) {});
  struct sigaction action{};
  action.sa_sigaction = &write_to_pipe;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP;
  for (const int signal : stop_signals) {
    ::sigaction(signal, &action, nullptr);
  }
  ::sigaction(SIGCHLD, &action, nullptr);
  return std::make_shared<PipeReader>(loop, std::move(ends.reader), [callback](std::string_view bytes) {
    for (const char byte : bytes) {
      callback(byte == 0 ? SIGINT : byte, byte == 0);
    }
  });
}

}  // namespace braid::launch
