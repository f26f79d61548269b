// Moves large objects in parts, several at a time.
#pragma once

#include <deque>
#include <functional>
#include <future>

#include "support/object_store.h"
#include "support/units.h"

namespace braid {

/// A transfer holds this many parts in memory, and one more.
inline constexpr size_t parts_in_flight = 8;
inline constexpr int64_t part_bytes = 8 * mebibyte;

/// Starts some requests on another thread. They are cancelled with this thread's own.
template <class Work>
auto start_requests(Work work) {
  return std::async(std::launch::async, [token = CancellableRequests::token(), work = std::move(work)] {
    const CancellableRequests scope(token);
    return work();
  });
}

/// Calls `work` with each index below `count`, on up to `parts_in_flight` threads, until one throws.
void for_each_in_parallel(size_t count, const std::function<void(size_t)>& work);

/// Reads one version of an object, and fetches the ranges that are announced in parallel.
class ObjectReader final : public Reader {
 public:
  /// Verifies what is fetched, in blocks of this size.
  struct BlockCheck {
    int64_t block_bytes = 1;
    std::function<bool(int64_t block, std::span<const std::byte>)> is_intact;
  };

  /// It is bad input if there is no such object.
  explicit ObjectReader(const std::filesystem::path& url);
  ObjectReader(std::filesystem::path url, ObjectInfo object);
  ~ObjectReader() override;

  const std::string& version() const { return object_.version; }
  void check_with(BlockCheck check) { check_ = std::move(check); }

  const std::filesystem::path& path() const override { return url_; }
  int64_t size() const override { return object_.bytes; }
  void read(int64_t offset, std::span<std::byte> bytes) const override;
  void will_read(Range bytes) const override;

 private:
  // Neighbouring ranges, which one request fetches.
  struct Window {
    Range bytes;
    std::vector<std::byte> buffer;
    std::shared_future<void> fetch;
  };

  Range whole_blocks(Range bytes) const;
  void fetch(Range bytes, std::vector<std::byte>& buffer) const;
  const Window* window_with(int64_t offset) const;

  std::filesystem::path url_;
  ObjectInfo object_;
  BlockCheck check_;
  mutable std::mutex mutex_;
  mutable std::deque<Window> windows_;
};

/// Writes an object of a known size. It appears only on `finish`.
class ObjectWriter {
 public:
  ObjectWriter(std::filesystem::path url, int64_t bytes);
  ObjectWriter(const ObjectWriter&) = delete;
  ObjectWriter& operator=(const ObjectWriter&) = delete;
  /// Aborts an upload that is unfinished, if it can.
  ~ObjectWriter();

  void write(std::span<const std::byte> bytes);
  /// Returns the object's version. It never replaces an object, and throws if there is one.
  std::string finish();

 private:
  struct Part {
    std::string content;
    std::future<std::string> tag;
  };

  void send_part();
  void await_oldest_part();

  std::filesystem::path url_;
  size_t part_size_;
  std::optional<Upload> upload_;
  std::string filling_;
  std::deque<Part> sending_;
  std::vector<std::string> tags_;
};

/// Copies an object of that size within the server, and replaces any at `target`.
void copy_object(const std::filesystem::path& source, int64_t bytes, const std::filesystem::path& target);

/// Copies a file to an object that must not exist.
void upload_file(const std::filesystem::path& file, const std::filesystem::path& url);

/// Calls `use` with all of a reader's content, in order.
void read_in_order(const Reader& reader, const std::function<void(std::span<const std::byte>)>& use);

}  // namespace braid
