#include "launch/agent/watchdog.h"

#include <filesystem>
#include <fstream>

#include "support/units.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

// The letter after the name, which may itself hold brackets.
char state_in(const fs::path& folder) {
  std::string line;
  std::getline(std::ifstream(folder / "stat"), line);
  const size_t place = line.rfind(") ");
  return place == std::string::npos ? '?' : line[place + 2];
}

// Running or ready to, waiting for a disk, or held by a debugger.
bool is_at_work(const fs::path& process) {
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

void Watchdog::feel(const Heartbeat& pulse, double now) {
  if (pulse.marks != vitals_.marks) {
    last_progress_ = now;
    idle_seconds_ = 0;
  }
  last_pulse_ = now;
  vitals_ = pulse;
}

std::optional<std::string> Watchdog::look(const Rules& rules, double now) {
  const fs::path process = fmt::format("/proc/{}", process_);
  // A large process takes some seconds to die.
  if (now > last_count_ + 20) {
    kills_ = {kills_[1], memory_kills()};
    last_count_ = now;
  }
  const double stride = now - std::exchange(last_look_, now);
  stopped_seconds_ = now > last_pulse_ + 0.25 && state_in(process) == 'T' ? stopped_seconds_ + stride : 0;
  if (stopped_seconds_ + 0.25 > rules.heartbeat_seconds) {
    return fmt::format("has been frozen for {} s (--heartbeat-timeout), as if by SIGSTOP",
                       rules.heartbeat_seconds);
  }
  const bool is_excused = vitals_.is_waiting && now < last_pulse_ + rules.heartbeat_seconds;
  if (seconds_without_progress(now) > 0.5 && !is_excused && !is_at_work(process)) {
    idle_seconds_ += stride;
  }
  if (idle_seconds_ < rules.stuck_seconds) {
    return std::nullopt;
  }
  return fmt::format(
      "is stuck: for {} it has neither computed, used a disk nor waited for another rank. If it may "
      "block for so long, raise --stuck-timeout",
      format_clock(rules.stuck_seconds));
}

}  // namespace braid
