#pragma once

#include <optional>

#include "support/files.h"

namespace braid::runtime {

/// A file that only grows. It is often on the same disk as the checkpoints, and training must outlast that
/// being full. So what cannot be written is kept, and tried again with the next.
class RetryingAppender {
 public:
  explicit RetryingAppender(const std::filesystem::path& path) : file_(path, File::Mode::append) {}

  const std::filesystem::path& path() const { return file_.path(); }

  /// Gives the reason, if these are the first of some bytes that have to wait.
  std::optional<std::string> append(std::string_view bytes);
  /// Writes what is waiting, or throws.
  void flush();
  /// Has the next bytes start a line, as a power cut may have left the last unfinished.
  void end_line();

 private:
  File file_;
  std::string waiting_;
  bool is_behind_ = false;
};

}  // namespace braid::runtime
