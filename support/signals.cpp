#include "support/signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <ctime>

namespace braid {
namespace {

std::atomic<int> first_signal = 0;
std::atomic<double> first_time = 0;
std::atomic<int> keyboard_interrupts = 0;
std::atomic<pid_t> catcher = 0;

// A handler may call this, unlike the standard library's clocks.
double now() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

void record(int signal) {
  if (double never = 0; first_time.compare_exchange_strong(never, now())) {
    first_signal = signal;
  }
}

// A launcher passes on the Ctrl-C that its workers have had too, so only those from the kernel are counted.
void note(int signal, siginfo_t* origin, void* /*context*/) {
  const int interrupted_errno = errno;
  if (::getpid() != catcher) {
    die_of(signal);  // In a child that has yet to exec.
  }
  if (origin->si_code == SI_KERNEL && keyboard_interrupts.fetch_add(1) > 0) {
    die_of(signal);
  }
  record(signal);
  errno = interrupted_errno;
}

}  // namespace

sigset_t stop_signal_set() {
  sigset_t set{};
  ::sigemptyset(&set);
  for (const int signal : stop_signals) {
    ::sigaddset(&set, signal);
  }
  return set;
}

void exit_on_stop_signals() {
  for (const int signal : stop_signals) {
    std::signal(signal, [](int number) { std::_Exit(static_cast<int>(status_after(number))); });
  }
}

void catch_stop_signals() {
  // Ctrl-C also ends a `tee` that the output goes to. Unlike ignoring the signal, this is not inherited.
  std::signal(SIGPIPE, [](int /*signal*/) {});
  catcher = ::getpid();
  struct sigaction action{};
  action.sa_sigaction = &note;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : stop_signals) {
    ::sigaction(signal, &action, nullptr);
  }
}

void request_stop(int signal) {
  if (catcher == 0) {
    std::_Exit(static_cast<int>(status_after(signal)));
  }
  record(signal);
}

std::optional<StopRequest> stop_request() {
  if (first_signal == 0) {
    return std::nullopt;
  }
  return StopRequest{first_signal, now() - first_time};
}

std::string stop_signal_name(int signal) {
  return signal == SIGTERM ? "SIGTERM" : signal == SIGINT ? "SIGINT" : "SIGUSR1";
}

void die_of(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace braid
