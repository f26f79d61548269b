#include "launch/agent/output.h"

#include <poll.h>
#include <unistd.h>

#include <optional>

#include "support/privacy.h"
#include "support/terminal.h"
#include "support/units.h"

namespace braid::launch {
namespace {

constexpr size_t max_queued_bytes = 64 * mebibyte;

// Text is dropped once the reader has closed the stream.
BackgroundWriter::Sink descriptor_sink(int descriptor) {
  return [descriptor](std::string_view text) {
    while (!text.empty()) {
      const ssize_t count = ::write(descriptor, text.data(), text.size());
      if (count < 0 && errno != EINTR && errno != EAGAIN) {
        if (descriptor == STDOUT_FILENO && errno != EPIPE) {
          record_output_error(errno);
        }
        return;
      }
      if (pollfd room{descriptor, POLLOUT, 0}; count < 0) {
        ::poll(&room, 1, -1);
      }
      text.remove_prefix(std::max<ssize_t>(0, count));
    }
  };
}

}  // namespace

BackgroundWriter::BackgroundWriter() : thread_([this] { work(); }) {}

BackgroundWriter::~BackgroundWriter() {
  const std::scoped_lock lock(mutex_);
  is_closing_ = true;
  wake_.notify_one();
}

void BackgroundWriter::add(Sink sink, std::string text) {
  const std::scoped_lock lock(mutex_);
  const bool was_dropping = std::exchange(is_dropping_, queued_bytes_ > max_queued_bytes);
  if (is_dropping_ && was_dropping) {
    return;
  }
  if (is_dropping_) {
    text = "\nbraid: some output is left out here, as it could not be written in time\n";
  }
  queued_bytes_ += text.size();
  queue_.emplace_back(std::move(sink), std::move(text));
  wake_.notify_one();
}

void BackgroundWriter::work() {
  for (std::unique_lock lock(mutex_);;) {
    wake_.wait(lock, [this] { return is_closing_ || !queue_.empty(); });
    if (queue_.empty()) {
      return;
    }
    auto [sink, text] = std::move(queue_.front());
    queue_.pop_front();
    queued_bytes_ -= text.size();
    lock.unlock();
    std::exchange(sink, {})(text);  // Closing a file can stall too.
    lock.lock();
  }
}

void AgentOutput::print(std::string_view text) {
  streams_.add(descriptor_sink(STDOUT_FILENO), std::string(text));
}

void AgentOutput::print_error(std::string_view text) {
  streams_.add(descriptor_sink(STDERR_FILENO), std::string(text));
}

void AgentOutput::say(const std::string& sentence) { print_error(line_for_user(sentence)); }

BackgroundWriter::Sink AgentOutput::log_file(const std::filesystem::path& path,
                                             std::filesystem::perms withheld) {
  struct Log {
    std::optional<File> file;
    bool has_warned = false;
  };
  return [this, path, withheld, log = std::make_shared<Log>()](const std::string& text) {
    try {
      if (!log->file) {
        withhold_from_new_files(withheld);
        make_folder(path.parent_path());
        log->file.emplace(path, File::Mode::append);
      }
      log->file->write(text);
    } catch (const Error& error) {
      if (!std::exchange(log->has_warned, true)) {
        say(fmt::format("{}; training goes on without that log", error.what()));
      }
    }
  };
}

}  // namespace braid::launch
