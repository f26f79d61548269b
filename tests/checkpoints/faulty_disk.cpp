#undef _FORTIFY_SOURCE  // It would define `open` itself.

#include "checkpoints/faulty_disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <fstream>
#include <mutex>
#include <utility>
#include <vector>

#include "support/files.h"

namespace braid::checkpoints::faulty_disk {
namespace {

namespace fs = std::filesystem;

struct Watch {
  std::mutex mutex;
  std::string folder;
  Hook before;
  Image image;
  std::vector<int> constraints;  // While a descriptor is open, no other node gets its inode's number.
};

std::atomic<bool> is_watching = false;
thread_local bool is_own_call = false;

Watch& state() {
  static Watch instance;
  return instance;
}

int64_t inode_of(const fs::path& path) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  return static_cast<int64_t>(status.st_ino);
}

int64_t scan(const fs::path& path) {
  const int64_t inode = inode_of(path);
  if (!state().image.seen.contains(inode)) {
    state().constraints.push_back(::open(path.c_str(), O_PATH));
  }
  Node node{.is_folder = fs::is_directory(path)};
  if (node.is_folder) {
    for (const std::string& name : names_in(path)) {
      node.entries[name] = scan(path / name);
    }
  } else {
    node.content = read_bytes(path);
  }
  state().image.seen[inode] = std::move(node);
  return inode;
}

fs::path path_of(int descriptor) {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
}

int64_t operate(const char* operation, const std::function<fs::path()>& target,
                const std::function<int64_t()>& call) {
  if (!is_watching || is_own_call) {
    return call();
  }
  const std::string path = target();
  if (!path.starts_with(state().folder)) {
    return call();
  }
  const std::scoped_lock lock(state().mutex);
  is_own_call = true;
  const int error = state().before(operation + (" " + path.substr(state().folder.size())));
  if (error == 0 && std::string_view(operation) == "fsync") {
    const int64_t inode = scan(path);
    state().image.synced[inode] = state().image.seen[inode];
  }
  is_own_call = false;
  if (error == 0) {
    return call();
  }
  errno = error;
  return -1;
}

void restore_node(const Image& image, int64_t inode, const fs::path& path,
                  const std::function<bool(int64_t, const Node&)>& survives) {
  const Node& seen = image.seen.at(inode);
  const Node node = survives(inode, seen)          ? seen
                    : image.synced.contains(inode) ? image.synced.at(inode)
                                                   : Node();
  if (!seen.is_folder) {
    std::ofstream(path, std::ios::binary) << node.content;
    return;
  }
  fs::create_directories(path);
  for (const auto& [name, entry] : node.entries) {
    restore_node(image, entry, path / name, survives);
  }
}

}  // namespace

void Image::restore(const fs::path& folder, const std::function<bool(int64_t, const Node&)>& survives) const {
  restore_node(*this, root, folder, survives);
}

void watch(const fs::path& folder, Hook before) {
  state().folder = fs::canonical(folder);
  state().before = std::move(before);
  state().image = {};
  state().image.root = scan(folder);
  state().image.synced = state().image.seen;
  is_watching = true;
}

Image image() {
  scan(state().folder);
  return state().image;
}

Image stop_watching() {
  is_watching = false;
  const std::scoped_lock lock(state().mutex);
  scan(state().folder);
  for (const int pin : std::exchange(state().constraints, {})) {
    ::close(pin);
  }
  return state().image;
}

}  // namespace braid::checkpoints::faulty_disk

using braid::checkpoints::faulty_disk::operate;
using braid::checkpoints::faulty_disk::path_of;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(rest, int) : 0;
  va_end(rest);
  const auto call = [&] { return ::syscall(SYS_openat, AT_FDCWD, path, flags, mode); };
  return static_cast<int>(operate((flags & O_CREAT) != 0 ? "create" : "open", [&] { return path; }, call));
}

ssize_t write(int descriptor, const void* data, size_t bytes) {
  return operate(
      "write", [&] { return path_of(descriptor); },
      [&] { return ::syscall(SYS_write, descriptor, data, bytes); });
}

// The images stand for the disk, so there is no need to wait for the real one.
int fsync(int descriptor) {
  return static_cast<int>(operate("fsync", [&] { return path_of(descriptor); }, [] { return 0; }));
}

int mkdir(const char* path, mode_t mode) {
  return static_cast<int>(
      operate("mkdir", [&] { return path; }, [&] { return ::syscall(SYS_mkdirat, AT_FDCWD, path, mode); }));
}

int rename(const char* from, const char* to) {
  return static_cast<int>(operate(
      "rename", [&] { return to; },
      [&] { return ::syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0); }));
}

int access(const char* path, int mode) {
  return static_cast<int>(
      operate("look", [&] { return path; }, [&] { return ::syscall(SYS_faccessat, AT_FDCWD, path, mode); }));
}

int remove(const char* path) {
  return unlinkat(AT_FDCWD, path, std::filesystem::is_directory(path) ? AT_REMOVEDIR : 0);
}

int unlinkat(int folder, const char* name, int flags) {
  return static_cast<int>(operate(
      "unlink", [&] { return path_of(folder) / name; },
      [&] { return ::syscall(SYS_unlinkat, folder, name, flags); }));
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
