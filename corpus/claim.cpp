#include "corpus/claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "support/files.h"

namespace braid {

std::unique_ptr<Claim> Claim::attempt(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor < 0) throw bad_input("cannot write {}: {}", path.string(), system_reason());
  auto claim = std::make_unique<Claim>(path, descriptor);
  if (::flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK || errno == EINTR) return nullptr;
    throw bad_input("cannot lock {}, which needs a file system with flock: {}", path.string(),
                    system_reason());
  }
  claim->is_locked_ = true;
  // Its last holder may have renamed or removed it since it was opened.
  return claim->is_still_named() ? std::move(claim) : nullptr;
}

Claim::~Claim() {
  if (is_locked_ && is_still_named()) ::unlink(path_.c_str());
  ::close(descriptor_);
}

bool Claim::is_still_named() const {
  struct stat held{};
  struct stat named{};
  return ::fstat(descriptor_, &held) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

}  // namespace braid
