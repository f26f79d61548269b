// An agent's terminal and log output. It is written on other threads, so that a paused terminal or a stalled
// disk never makes the agent miss a heartbeat.
#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <mutex>
#include <thread>

#include "support/files.h"
#include "support/terminal.h"

namespace braid::launch {

/// Writes in order on its own thread, and flushes on destruction. If it falls far behind, it drops text and
/// prints a note.
class BackgroundWriter {
 public:
  using Sink = std::function<void(const std::string&)>;

  BackgroundWriter();
  ~BackgroundWriter();

  void add(Sink sink, std::string text);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::pair<Sink, std::string>> queue_;
  size_t queued_bytes_ = 0;
  bool is_dropping_ = false;
  bool is_closing_ = false;
  std::jthread thread_;
};

class AgentOutput {
 public:
  void print(std::string_view text);
  void print_error(std::string_view text);
  /// Prints one of the launcher's own messages on standard error.
  void say(const std::string& sentence);

  /// A sink that appends to a file, and creates its folder if needed. It warns once if that fails.
  BackgroundWriter::Sink log_file(const std::filesystem::path& path, std::filesystem::perms withheld);
  void log(const BackgroundWriter::Sink& file, std::string_view text) { logs_.add(file, std::string(text)); }

 private:
  BackgroundWriter streams_;
  BackgroundWriter logs_;
};

}  // namespace braid::launch
