// Standard output and standard error. File names, a job's strings and sampled text may hold escape codes, so
// all text passes through here.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/ticker.h"

namespace braid {

/// Control characters other than tabs and line ends become `\u001b` and the like, which means the same
/// inside a JSON or TOML string.
std::string escape_controls(std::string_view text);

/// These escape the text, and write it at once.
void print(std::string_view text);
void print_error(std::string_view text);

/// For a model's own text, which is escaped only if it goes to a terminal.
void print_generated(std::string_view text);

/// The width of the terminal that standard output goes to, directly or through an agent. 80 if it is unknown.
int64_t terminal_columns();
/// Rewrites the terminal's current line.
void print_over_line(std::string_view text);

/// "braid: ...", escaped, and on a line of its own even if a rank has left its progress line unfinished.
std::string line_for_user(std::string_view sentence);
/// Writes that line to standard error, and waits for it.
void tell_user(std::string_view sentence);

/// Occupies any of the three standard descriptors that is closed, so that no file is opened in its place.
/// Writing to it still fails.
void reserve_standard_streams();

/// Printing never throws. It records the first `errno`, and `require_output_written` then throws.
void record_output_error(int error);
void require_output_written();

/// Tells the user "waiting for ..." if it still exists after a few seconds.
class WaitNotice {
 public:
  static constexpr double quiet_seconds = 3;

  /// `subject` is called once, on another thread.
  explicit WaitNotice(std::function<std::string()> subject);

 private:
  Ticker ticker_;
};

}  // namespace braid
