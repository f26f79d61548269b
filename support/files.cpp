#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <system_error>
#include <thread>
#include <utility>

#include "support/error.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/object_transfer.h"
#include "support/text.h"

namespace braid {

namespace fs = std::filesystem;

namespace {

std::chrono::nanoseconds since_epoch(const timespec& time) {
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// A full or failing disk is not the user's mistake.
Error folder_error(const char* verb, const fs::path& folder, std::error_code error) {
  constexpr std::array disk_faults{ENOSPC, EDQUOT, EIO, EROFS, ESTALE, ENOTCONN};
  const bool is_disk_fault = std::ranges::count(disk_faults, error.value()) > 0;
  return {is_disk_fault ? ExitStatus::failed : ExitStatus::bad_input,
          fmt::format("cannot {} the folder {}: {}", verb, folder.string(), error.message())};
}

// The system would take a URL for a path in a folder named "s3:".
void require_local(const fs::path& path) {
  if (is_in_bucket(path)) {
    throw bad_input("{} is in a bucket, but only a local path will do here", ObjectName(path).url().string());
  }
}

}  // namespace

std::optional<std::string> wrong_url_problem(const std::string& path) {
  const std::string text = lower_case(path);
  const size_t end = std::min(text.find_first_of(":/"), text.size());
  const bool has_scheme = text.substr(end).starts_with(end > 1 ? ":/" : "://");
  if (is_in_bucket(path) || !(has_scheme || text.starts_with("s3:") || text.starts_with("s3//"))) {
    return std::nullopt;
  }
  return fmt::format(
      "starts with {:?}, but the only URLs that Braid takes are s3://BUCKET/KEY; for another service with an "
      "S3 interface, set AWS_ENDPOINT_URL",
      path.substr(0, path.find_first_not_of(":/", end)));
}

fs::path absolute_path(const fs::path& path) {
  return is_in_bucket(path) ? ObjectName(path).url() : fs::absolute(path).lexically_normal();
}

std::string system_reason() { return std::generic_category().message(errno); }

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
  require_local(path_);
  std::error_code ignored;
  if (mode == Mode::read && fs::exists(path_, ignored) && !fs::is_regular_file(path_, ignored)) {
    throw bad_input("cannot read {}: it is not a regular file", path_.string());
  }
  const int flags =
      mode == Mode::read ? O_RDONLY : O_WRONLY | O_CREAT | (mode == Mode::append ? O_APPEND : O_TRUNC);
  descriptor_ = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ >= 0) {
    return;
  }
  if (mode == Mode::read && errno != ENOENT && errno != ENOTDIR) {
    throw unreadable(ExitStatus::bad_input);
  }
  if (mode == Mode::read) {
    throw bad_input("cannot read {}: {}", path_.string(), system_reason());
  }
  throw failure("cannot write {}: {}", path_.string(), system_reason());
}

Unreadable File::unreadable(ExitStatus status) const {
  return {status, fmt::format("cannot read {}: {}", path_.string(), system_reason())};
}

File::~File() { ::close(descriptor_); }

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) {
    throw unreadable(ExitStatus::failed);
  }
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) {
      continue;
    }
    if (count < 0) {
      throw unreadable(ExitStatus::failed);
    }
    if (count == 0) {
      throw bad_input("{} is cut short: it ends at byte {}", path_.string(), size());
    }
    bytes = bytes.subspan(count);
    mark_progress();
    offset += count;
  }
}

void File::read_uncached(int64_t offset, std::span<std::byte> bytes) const {
  ssize_t count = 0;
  if (::fcntl(descriptor_, F_SETFL, O_DIRECT) == 0) {
    count = std::max<ssize_t>(0, ::pread(descriptor_, bytes.data(), bytes.size(), offset));
    ::fcntl(descriptor_, F_SETFL, 0);
  }
  read(offset + count, bytes.subspan(count));
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) {
      continue;
    }
    if (count < 0) {
      throw failure("cannot write {}: {}", path_.string(), system_reason());
    }
    bytes = bytes.subspan(count);
    mark_progress();
  }
}

void File::truncate(int64_t size) {
  if (::ftruncate(descriptor_, size) != 0) {
    throw failure("cannot write {}: {}", path_.string(), system_reason());
  }
}

// Only a hint: `sync` reports any error.
void File::start_sync() const { ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

void File::sync() {
  if (::fsync(descriptor_) != 0) {
    throw failure("cannot write {}: {}", path_.string(), system_reason());
  }
}

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, File::Mode::read);
  const auto size = static_cast<size_t>(file.size());
  if (size == 0) {
    return;
  }
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED) {
    throw failure("cannot map {}: {}", path.string(), system_reason());
  }
  bytes_ = {static_cast<std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) {
    ::munmap(bytes_.data(), bytes_.size());
  }
}

void MappedFile::drop_pages() const {
  if (!bytes_.empty()) {
    ::madvise(bytes_.data(), bytes_.size(), MADV_DONTNEED);
  }
}

std::unique_ptr<Reader> open_reader(const fs::path& path) {
  if (is_in_bucket(path)) {
    return std::make_unique<ObjectReader>(path);
  }
  return std::make_unique<File>(path, File::Mode::read);
}

std::string read_bytes(const fs::path& path) { return bytes_at(*open_reader(path), 0, INT64_MAX); }

std::string bytes_at(const Reader& file, int64_t offset, int64_t count) {
  std::string bytes(std::clamp<int64_t>(file.size() - offset, 0, count), '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void FileStamp::wait_for_next_tick() const {
  constexpr std::chrono::milliseconds longest_tick(10);
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME_COARSE, &now);
  if (const auto ahead = changed - since_epoch(now); ahead.count() >= 0 && ahead < longest_tick) {
    std::this_thread::sleep_for(longest_tick);
  }
}

std::optional<FileStamp> stamp_of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    return std::nullopt;
  }
  return FileStamp{status.st_ino, status.st_size, since_epoch(status.st_mtim), since_epoch(status.st_ctim)};
}

void write_text(const std::filesystem::path& path, std::string_view text) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::symlink_status(path, error);
  if (std::filesystem::exists(status) && !std::filesystem::is_regular_file(status)) {
    std::ofstream file(path);
    if (!(file << text << std::flush)) {
      throw failure("cannot write {}: {}", path.string(), system_reason());
    }
    return;
  }
  const std::filesystem::path partial = path.string() + ".partial-" + process_id();
  try {
    File(partial, File::Mode::create).write(text);
    rename_entry(partial, path);
  } catch (...) {
    std::filesystem::remove(partial, error);
    throw;
  }
}

void refuse_to_overwrite(const std::filesystem::path& output, const std::string& flag,
                         std::initializer_list<std::filesystem::path> inputs) {
  for (const std::filesystem::path& input : inputs) {
    if (std::error_code ignored; std::filesystem::equivalent(input, output, ignored)) {
      throw bad_input("{} is {}, which this command reads; name another file", flag, output.string());
    }
  }
}

void make_folder(const fs::path& path) {
  require_local(path);
  std::error_code error;
  std::vector<fs::path> parents;  // Of the folders that are missing.
  for (fs::path at = fs::absolute(path); !fs::exists(at, error) && at.has_relative_path();
       at = at.parent_path()) {
    parents.push_back(at.parent_path());
  }
  fs::create_directories(path, error);
  if (error) {
    throw folder_error("make", path, error);
  }
  for (const fs::path& parent : parents) {
    if (::access(parent.c_str(), R_OK) == 0) {
      sync_folder(parent);
    }
  }
}

void make_new_folder(const fs::path& path) {
  if (::mkdir(path.c_str(), 0777) != 0) {
    throw failure("cannot make the folder {}: {}", path.string(), system_reason());
  }
}

bool is_absent(const fs::path& path) {
  if (is_in_bucket(path)) {
    return !is_present(path);
  }
  return ::access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return is_in_bucket(path) ? object_store().stat(path) || is_folder(path) : fs::exists(path, ignored);
}

bool is_folder(const fs::path& path) {
  if (is_in_bucket(path)) {
    return !object_store().list(path, {.wants_only_one = true}).empty() || ObjectName(path).key.empty();
  }
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  if (is_in_bucket(folder)) {
    std::ranges::transform(object_store().list(folder, {}), std::back_inserter(names), &ObjectInfo::name);
    return names;
  }
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw folder_error("read", folder, error);
  }
  std::ranges::sort(names);
  return names;
}

void rename_entry(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    throw failure("cannot rename {} to {}: {}", from.string(), to.string(), system_reason());
  }
}

void remove_tree(const fs::path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

void sync_folder(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // Some network file systems have no such call for folders, and answer EINVAL.
  const bool synced = descriptor >= 0 && (::fsync(descriptor) == 0 || errno == EINVAL);
  const std::string reason = system_reason();
  if (descriptor >= 0) {
    ::close(descriptor);
  }
  if (!synced) {
    throw failure("cannot sync the folder {}: {}", path.string(), reason);
  }
}

}  // namespace braid
