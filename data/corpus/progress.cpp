#include "data/corpus/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "support/heartbeat.h"
#include "support/terminal.h"
#include "support/units.h"

namespace braid::data {
namespace {

constexpr const char* erase_line = "\r\033[K";

size_t terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string title, int64_t total_bytes, bool is_shown)
    : title_(std::move(title)),
      total_(total_bytes),
      is_shown_(is_shown),
      is_terminal_(::isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() { erase_bar(); }

void ProgressBar::advance(int64_t bytes) {
  mark_progress();
  done_ += bytes;
  const double seconds = stopwatch_.seconds();
  if (!is_shown_ || seconds < next_seconds_ || done_ == 0) {
    return;
  }
  next_seconds_ = seconds + (is_terminal_ ? 0.1 : 30);
  has_printed_ = true;

  const double fraction = static_cast<double>(done_) / static_cast<double>(std::max(total_, done_));
  const std::string state = fmt::format("{:.0f}% of {}, {} left", 100 * fraction, format_bytes(total_),
                                        format_clock(seconds / fraction - seconds));
  if (!is_terminal_) {
    return print_error(fmt::format("{}: {}\n", title_, state));
  }
  constexpr int width = 20;
  const std::string filled(static_cast<size_t>(fraction * width), '#');
  // A line that wraps cannot be erased.
  erase_bar();
  print_error(fmt::format("[{:{}}] {}: {}", filled, width, state, title_).substr(0, terminal_columns() - 1));
}

void ProgressBar::finish() {
  if (!has_printed_) {
    return;
  }
  erase_bar();
  print_error(
      fmt::format("{}: {} done in {}\n", title_, format_bytes(total_), format_clock(stopwatch_.seconds())));
  has_printed_ = false;
}

void ProgressBar::erase_bar() {
  if (has_printed_ && is_terminal_) {
    std::fputs(erase_line, stderr);
  }
}

}  // namespace braid::data
