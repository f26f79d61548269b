#include "runtime/metrics/retrying_appender.h"

#include <utility>

#include "support/first_error.h"

namespace braid::runtime {

std::optional<std::string> RetryingAppender::append(std::string_view bytes) {
  waiting_ += bytes;
  try {
    flush();
  } catch (const Error& error) {
    if (!std::exchange(is_behind_, true)) {
      return error.what();
    }
  }
  return std::nullopt;
}

void RetryingAppender::flush() {
  const int64_t size = file_.size();
  try {
    file_.write(waiting_);
    waiting_.clear();
    is_behind_ = false;
  } catch (const Error&) {
    FirstError().attempt([&] { file_.truncate(size); });
    throw;
  }
}

void RetryingAppender::end_line() {
  if (file_.size() == 0) {
    return;
  }
  std::byte last{};
  File(path(), File::Mode::read).read(file_.size() - 1, {&last, 1});
  if (last != std::byte{'\n'}) {
    waiting_ += '\n';
  }
}

}  // namespace braid::runtime
