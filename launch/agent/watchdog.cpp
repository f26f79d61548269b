#include "launch/agent/watchdog.h"

#include <filesystem>
#include <fstream>

#include "support/units.h"

namespace braid::launch {
namespace {

namespace fs = std::filesystem;

// The state letter in /proc's stat file. It follows the process's name, which may contain parentheses.
char state_in(const fs::path& folder) {
  std::string line;
  std::getline(std::ifstream(folder / "stat"), line);
  const size_t place = line.rfind(") ");
  return place == std::string::npos ? '?' : line[place + 2];
}

// Whether any thread is runnable, waiting for a disk, or stopped by a debugger.
bool is_busy(const fs::path& process) {
  std::error_code has_gone;
  for (fs::directory_iterator thread(process / "task", has_gone), end; thread != end;
       thread.increment(has_gone)) {
    const char state = state_in(*thread);
    if (state == 'R' || state == 'D' || state == 't') {
      return true;
    }
  }
  return false;
}

}  // namespace

void Watchdog::on_heartbeat(const Heartbeat& heartbeat, double now) {
  if (heartbeat.marks != heartbeat_.marks) {
    last_progress_ = now;
    idle_seconds_ = 0;
  }
  last_heartbeat_time_ = now;
  heartbeat_ = heartbeat;
}

std::optional<std::string> Watchdog::check(const LaunchPolicy& policy, double now) {
  const fs::path process = fmt::format("/proc/{}", process_);
  // A large process takes some seconds to die, so OOM kills are compared with an older count.
  if (now > last_count_ + 20) {
    kills_ = {kills_[1], memory_kills()};
    last_count_ = now;
  }
  const double elapsed = now - std::exchange(last_check_time_, now);
  stopped_seconds_ =
      now > last_heartbeat_time_ + 0.25 && state_in(process) == 'T' ? stopped_seconds_ + elapsed : 0;
  if (stopped_seconds_ + 0.25 > policy.heartbeat_seconds) {
    return fmt::format("has been frozen for {} s (--heartbeat-timeout), as if by SIGSTOP",
                       policy.heartbeat_seconds);
  }
  const bool is_excused = heartbeat_.is_waiting && now < last_heartbeat_time_ + policy.heartbeat_seconds;
  if (seconds_without_progress(now) > 0.5 && !is_excused && !is_busy(process)) {
    idle_seconds_ += elapsed;
  }
  if (idle_seconds_ < policy.stuck_seconds) {
    return std::nullopt;
  }
  return fmt::format(
      "is stuck: for {} it has neither computed, used a disk nor waited for another rank. If it may "
      "block for so long, raise --stuck-timeout",
      format_clock(policy.stuck_seconds));
}

}  // namespace braid::launch
