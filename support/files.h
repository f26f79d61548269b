// File and folder operations, with errors that name the path. Those that say so also take the s3:// URL of an
// object or a folder in a bucket, and throw `BucketError` if it does not answer.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"
#include "support/reader.h"

namespace braid {

/// An I/O or permission error on a file that exists. Its content may be intact.
class Unreadable : public Error {
 public:
  using Error::Error;
};

inline constexpr std::string_view bucket_scheme = "s3://";

inline bool is_in_bucket(const std::filesystem::path& path) {
  return path.native().starts_with(bucket_scheme);
}

/// If the system would take `path` for a local one, although it looks like a URL, this says so, as the rest
/// of a sentence about it. It quotes only the start, as the rest may hold credentials.
std::optional<std::string> wrong_url_problem(const std::string& path);

/// Absolute, and without `.`, `..` or repeated slashes. It takes a URL too.
std::filesystem::path absolute_path(const std::filesystem::path& path);

/// An open local file. Every failure throws an error that names the path and the system's reason; a file
/// that cannot be opened for reading counts as bad input.
class File final : public Reader {
 public:
  enum class Mode { read, create, append };

  File(std::filesystem::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override;

  int64_t size() const override;
  void read(int64_t offset, std::span<std::byte> bytes) const override;
  /// As `read`, but it bypasses the page cache if `offset` and `bytes` are aligned to a page, and the file
  /// system allows. No other thread may use the file meanwhile.
  void read_uncached(int64_t offset, std::span<std::byte> bytes) const;
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void truncate(int64_t size);
  /// Starts writing back to the disk, so that `sync` has less to wait for.
  void start_sync() const;
  /// Returns once all that was written is on the disk.
  void sync();

  const std::filesystem::path& path() const override { return path_; }
  int descriptor() const { return descriptor_; }

 private:
  Unreadable unreadable(ExitStatus status) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// A file mapped into memory for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  /// Takes the pages read so far out of this process's resident set. The system keeps them cached.
  void drop_pages() const;

 private:
  std::span<std::byte> bytes_;
};

/// These two take a URL too.
std::unique_ptr<Reader> open_reader(const std::filesystem::path& path);
std::string read_bytes(const std::filesystem::path& path);

/// Up to `count` bytes from `offset` on.
std::string bytes_at(const Reader& file, int64_t offset, int64_t count);

/// The content of some files, by name.
using FileSet = std::map<std::string, std::string>;

/// The metadata that shows whether a file has changed.
struct FileStamp {
  uint64_t inode = 0;
  int64_t bytes = 0;
  std::chrono::nanoseconds modified{};
  std::chrono::nanoseconds changed{};

  bool operator==(const FileStamp&) const = default;

  /// Files' times move in ticks, so a write in the same tick as the last one would not show. After this
  /// call, any write does.
  void wait_for_next_tick() const;
};

/// Empty if `stat` fails. `errno` then says why.
std::optional<FileStamp> stamp_of(const std::filesystem::path& path);

/// Replaces a file atomically, so that no reader sees a part of the text. A device or a pipe is just written
/// to.
void write_text(const std::filesystem::path& path, std::string_view text);

/// Throws bad input if `output`, which `flag` names, is one of a command's `inputs`.
void refuse_to_overwrite(const std::filesystem::path& output, const std::string& flag,
                         std::initializer_list<std::filesystem::path> inputs);

/// Creates a folder and its parents where they are missing, durably.
void make_folder(const std::filesystem::path& path);

/// Creates a folder that must not exist yet. Its parent must.
void make_new_folder(const std::filesystem::path& path);

/// True only if the system says so, and not if it fails to answer. It takes a URL too.
bool is_absent(const std::filesystem::path& path);
/// These two are true only if the system says so. They take a URL too.
bool is_present(const std::filesystem::path& path);
bool is_folder(const std::filesystem::path& path);

/// The names in a folder, sorted. One that does not exist has none. It takes a URL too.
std::vector<std::string> names_in(const std::filesystem::path& folder);

/// Renames a file or a folder. It replaces a file, but no folder that holds anything.
void rename_entry(const std::filesystem::path& from, const std::filesystem::path& to);

/// Deletes a folder recursively, and ignores errors.
void remove_tree(const std::filesystem::path& path);

/// Makes the creation and renaming of a folder's entries durable.
void sync_folder(const std::filesystem::path& path);

/// The system's message for the current `errno`.
std::string system_reason();

}  // namespace braid
