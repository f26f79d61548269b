#include "support/terminal.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

std::atomic<int> output_error = 0;

void put_on_output(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    record_output_error(errno);
  }
}

}  // namespace

std::string escape_controls(std::string_view text) {
  std::string escaped;
  escaped.reserve(text.size());
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    const auto next = static_cast<unsigned char>(at + 1 < text.size() ? text[at + 1] : '\0');
    const bool is_layout = byte == '\t' || byte == '\n' || (byte == '\r' && next == '\n');
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // UTF-8 for the C1 controls.
      escaped += fmt::format("\\u{:04x}", next);
      ++at;
    } else if ((byte < ' ' && !is_layout) || byte == 0x7F) {
      escaped += fmt::format("\\u{:04x}", byte);
    } else {
      escaped += text[at];
    }
  }
  return escaped;
}

void print(std::string_view text) { put_on_output(escape_controls(text)); }

void print_error(std::string_view text) { std::fputs(escape_controls(text).c_str(), stderr); }

// An agent passes its workers' output on, and tells them where it goes.
void print_generated(std::string_view text) {
  const bool is_for_terminal = ::isatty(STDOUT_FILENO) != 0 || environment_variable("BRAID_TERMINAL");
  put_on_output(is_for_terminal ? escape_controls(text) : text);
}

int64_t terminal_columns() {
  if (winsize size{}; ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    return size.ws_col;
  }
  return parse_integer(environment_variable("BRAID_TERMINAL").value_or("")).value_or(80);
}

void print_over_line(std::string_view text) { put_on_output("\r" + escape_controls(text) + "\033[K"); }

std::string line_for_user(std::string_view sentence) {
  return fmt::format("{}braid: {}\n", ::isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "",
                     escape_controls(sentence));
}

void tell_user(std::string_view sentence) { std::fputs(line_for_user(sentence).c_str(), stderr); }

// `open` takes the lowest free number.
void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) {
      ::open("/dev/null", O_RDONLY);
    }
  }
}

void record_output_error(int error) {
  int none = 0;
  output_error.compare_exchange_strong(none, error);
}

void require_output_written() {
  if (output_error == 0) {
    return;
  }
  throw failure("cannot write to standard output: {}", std::generic_category().message(output_error));
}

WaitNotice::WaitNotice(std::function<std::string()> subject)
    : ticker_(quiet_seconds, [subject = std::move(subject), is_first = true](bool is_last) mutable {
        if (std::exchange(is_first, false)) {
          return true;
        }
        if (!is_last) {
          tell_user("waiting for " + subject());
        }
        return false;
      }) {}

}  // namespace braid
