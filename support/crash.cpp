#include "support/crash.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <fstream>
#include <ranges>

#include "support/health.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/signals.h"
#include "support/units.h"

namespace braid {
namespace {

constexpr std::array crash_signals = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};

// Prepared in advance, as a crash may come from within malloc, and never freed, as it may come during exit.
struct CrashMessages {
  std::string subject;
  std::array<std::string, NSIG> openings;  // By signal, up to the activity.
};
CrashMessages* crash_messages = nullptr;

std::string hint_for(int signal) {
  switch (signal) {
    case SIGKILL:
      return "; if you did not kill it, the system may have run out of memory";
    case SIGBUS:
      return "; " + shared_memory_shortage().value_or("a data file may have been cut short while in use");
    case SIGILL:
      return "; this build may need instructions that the processor lacks";
    case SIGSEGV:
    case SIGABRT:
    case SIGFPE:
      return "; that is a fault in Braid, in a library or in the hardware, and not in the job";
    default:
      return "";
  }
}

std::string opening_for(int signal) {
  return crash_messages->subject + explain_death(signal) + last_seen(node_name(), "");
}

void say_and_die(int signal) {
  // The threads of a parallel loop crash together. The others must not end the process while one is printing.
  static std::atomic_flag is_speaking;
  while (is_speaking.test_and_set()) {
    ::pause();
  }
  auto& openings = crash_messages->openings;
  ::alarm(5);  // In case it cannot even do this.
  // Only now is it known whether /dev/shm is full.
  if (signal == SIGBUS) {
    openings[SIGBUS] = opening_for(signal);
  }
  std::array<char, 2048> text{};
  const auto written =
      fmt::format_to_n(text.data(), text.size(), "{}{}\n", openings.at(signal), unguarded_activity());
  [[maybe_unused]] const ssize_t ignored = ::write(STDERR_FILENO, text.data(), written.out - text.data());
  die_of(signal);
}

}  // namespace

std::string explain_death(int signal) {
  return fmt::format("was killed by signal {} ({}){}", signal, ::strsignal(signal), hint_for(signal));
}

std::string explain_memory_kill() {
  return fmt::format(
      "was killed by the kernel, as memory ran out. The ranks there have {} between them, less what other "
      "programs take. Set parallel.memory_limit lower, or ask for more memory",
      format_bytes(usable_memory_bytes()));
}

std::string last_seen(const std::string& host, const std::string& activity) {
  return fmt::format("\n  It ran on {}, and was last seen at {}", host, activity);
}

int64_t memory_kills() {
  std::vector<std::filesystem::path> places{"/proc/vmstat"};
  for (const std::filesystem::path& folder : cgroup_folders()) {
    places.insert(places.end(), {folder / "memory.events", folder / "memory.oom_control"});
  }
  for (const std::filesystem::path& place : std::views::reverse(places)) {
    std::ifstream counters(place);
    int64_t count = 0;
    for (std::string name; counters >> name >> count;) {
      if (name == "oom_kill") {
        return count;
      }
    }
  }
  return 0;
}

void explain_own_crashes(int rank) {
  // A stack that has overflowed has no room for the handler.
  static std::array<char, 256 * kibibyte> spare_stack;
  const stack_t stack{.ss_sp = spare_stack.data(), .ss_size = spare_stack.size()};
  ::sigaltstack(&stack, nullptr);
  crash_messages = new CrashMessages{.subject = fmt::format("braid: rank {} ", rank)};
  struct sigaction action{};
  action.sa_handler = say_and_die;
  action.sa_flags = SA_NODEFER | SA_ONSTACK;
  for (const int signal : crash_signals) {
    crash_messages->openings.at(signal) = opening_for(signal);
    ::sigaction(signal, &action, nullptr);
  }
}

}  // namespace braid
