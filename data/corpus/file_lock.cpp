#include "data/corpus/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>
#include <utility>

#include "support/checksum.h"
#include "support/files.h"
#include "support/heartbeat.h"
#include "support/stopwatch.h"
#include "support/terminal.h"

namespace braid::data {
namespace {

// Removes the files that dead processes left. Releasing a claim removes its file.
void remove_stale_temporaries(const std::filesystem::path& folder) {
  for (const std::string& name : names_in(folder)) {
    const size_t key_end = name.find_first_not_of("0123456789abcdef");
    if (key_end != Checksum::digits || name.substr(key_end) != ".partial") {
      continue;
    }
    try {
      FileLock::attempt(folder / name,
                        std::filesystem::perms::group_all | std::filesystem::perms::others_all);
    } catch (const Error&) {
      continue;  // It is another user's.
    }
  }
}

}  // namespace

std::unique_ptr<FileLock> FileLock::await(const std::filesystem::path& path, std::filesystem::perms withheld,
                                          std::string task) {
  make_folder(path.parent_path());
  remove_stale_temporaries(path.parent_path());
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    if (auto claim = attempt(path, withheld)) {
      return claim;
    }
    mark_progress();
    if (!task.empty() && waited.seconds() > 1) {
      print_error(fmt::format("Waiting for another process to {}\n", std::exchange(task, "")));
    }
  }
}

std::unique_ptr<FileLock> FileLock::attempt(const std::filesystem::path& path,
                                            std::filesystem::perms withheld) {
  const int descriptor =
      ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666U & ~static_cast<mode_t>(withheld));
  if (descriptor < 0) {
    throw bad_input("cannot write {}: {}", path.string(), system_reason());
  }
  auto claim = std::make_unique<FileLock>(path, descriptor);
  if (::flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK || errno == EINTR) {
      return nullptr;
    }
    throw bad_input("cannot lock {}, which needs a file system with flock: {}", path.string(),
                    system_reason());
  }
  claim->is_locked_ = true;
  // Its last holder may have renamed or removed it since it was opened.
  return claim->is_still_named() ? std::move(claim) : nullptr;
}

FileLock::~FileLock() {
  if (is_locked_ && is_still_named()) {
    ::unlink(path_.c_str());
  }
  ::close(descriptor_);
}

bool FileLock::is_still_named() const {
  struct stat held{};
  struct stat named{};
  return ::fstat(descriptor_, &held) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

}  // namespace braid::data
