#include "support/object_transfer.h"

#include <algorithm>
#include <atomic>

#include "support/first_error.h"
#include "support/heartbeat.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

// Fetching a gap of this size takes less time than another request.
constexpr int64_t max_gap_bytes = 256 * kibibyte;
constexpr int fetches_of_a_damaged_range = 3;

ObjectInfo require_object(const fs::path& url) {
  if (const auto object = object_store().stat(url)) {
    return *object;
  }
  throw bad_input("cannot read {}: {}", url.string(),
                  is_folder(url) ? "it is a folder" : "there is no such object");
}

int64_t part_size_for(int64_t bytes, int64_t usual) {
  return std::max(usual, round_up(ceil_div(bytes, max_upload_parts), mebibyte));
}

}  // namespace

void for_each_in_parallel(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> threads(std::min(count, parts_in_flight));
  for (std::future<void>& thread : threads) {
    thread = start_requests([&] {
      try {
        for (size_t index = next++; index < count; index = next++) {
          work(index);
          mark_progress();
        }
      } catch (...) {
        next = count;
        throw;
      }
    });
  }
  std::ranges::for_each(threads, &std::future<void>::get);
}

ObjectReader::ObjectReader(const fs::path& url) : ObjectReader(url, require_object(url)) {}

ObjectReader::ObjectReader(fs::path url, ObjectInfo object)
    : url_(std::move(url)), object_(std::move(object)) {}

// The fetches use the other members.
ObjectReader::~ObjectReader() { windows_.clear(); }

Range ObjectReader::whole_blocks(Range bytes) const {
  return {bytes.begin - bytes.begin % check_.block_bytes,
          std::min(size(), round_up(bytes.end, check_.block_bytes))};
}

void ObjectReader::fetch(Range bytes, std::vector<std::byte>& buffer) const {
  buffer.resize(bytes.size());
  for (int attempt = 0; attempt < fetches_of_a_damaged_range; ++attempt) {
    object_store().get(url_, object_.version, bytes.begin, buffer);
    mark_progress();
    bool is_intact = true;
    for (int64_t start = 0; check_.is_intact && is_intact && start < bytes.size();
         start += check_.block_bytes) {
      is_intact = check_.is_intact(
          (bytes.begin + start) / check_.block_bytes,
          std::span(buffer).subspan(start, std::min(check_.block_bytes, bytes.size() - start)));
    }
    if (is_intact) {
      return;
    }
  }
  throw bad_input("{} is damaged: its checksum is wrong", url_.string());
}

void ObjectReader::will_read(Range bytes) const {
  const std::scoped_lock lock(mutex_);
  for (bytes = whole_blocks(bytes); !bytes.empty(); bytes.begin = windows_.back().bytes.end) {
    const auto extends = [&](const Window& last) {
      const int64_t reach = std::min(last.bytes.end + max_gap_bytes, last.bytes.begin + part_bytes);
      return !last.fetch.valid() && Range{last.bytes.begin, reach}.contains(bytes.begin);
    };
    if (windows_.empty() || !extends(windows_.back())) {
      windows_.push_back({.bytes = {bytes.begin, bytes.begin}});
    }
    Range& window = windows_.back().bytes;
    window.end = std::clamp(bytes.end, window.end, window.begin + part_bytes);
  }
}

// Drops the windows before it, and keeps those after it coming. Null if the offset was not announced.
const ObjectReader::Window* ObjectReader::window_with(int64_t offset) const {
  std::vector<std::byte> spare;
  for (; !windows_.empty() && !windows_.front().bytes.contains(offset); windows_.pop_front()) {
    if (windows_.front().fetch.valid()) {
      windows_.front().fetch.wait();
    }
    spare = std::move(windows_.front().buffer);
  }
  if (windows_.empty()) {
    return nullptr;
  }
  for (size_t index = 0; index < std::min(windows_.size(), parts_in_flight); ++index) {
    if (Window& window = windows_[index]; !window.fetch.valid()) {
      window.buffer = std::exchange(spare, {});
      window.fetch = start_requests([this, &window] { fetch(window.bytes, window.buffer); });
    }
  }
  windows_.front().fetch.get();
  return &windows_.front();
}

void ObjectReader::read(int64_t offset, std::span<std::byte> bytes) const {
  if (offset + std::ssize(bytes) > size()) {
    throw bad_input("{} is cut short: it ends at byte {}", url_.string(), size());
  }
  const std::scoped_lock lock(mutex_);
  while (!bytes.empty()) {
    Window unannounced;
    const Window* window = window_with(offset);
    if (window == nullptr) {
      unannounced.bytes = whole_blocks({offset, offset + std::min(part_bytes, std::ssize(bytes))});
      fetch(unannounced.bytes, unannounced.buffer);
      window = &unannounced;
    }
    const int64_t count = std::min(std::ssize(bytes), window->bytes.end - offset);
    std::copy_n(window->buffer.begin() + (offset - window->bytes.begin), count, bytes.begin());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

ObjectWriter::ObjectWriter(fs::path url, int64_t bytes)
    : url_(std::move(url)), part_size_(part_size_for(bytes, part_bytes)) {
  filling_.reserve(std::min<size_t>(bytes, part_size_));
}

ObjectWriter::~ObjectWriter() {
  sending_.clear();
  if (upload_) {
    FirstError().attempt([&, &upload = *upload_] { object_store().abort(upload); });
  }
}

void ObjectWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    if (filling_.size() == part_size_) {
      send_part();
    }
    const size_t count = std::min(bytes.size(), part_size_ - filling_.size());
    filling_.append(reinterpret_cast<const char*>(bytes.data()), count);
    bytes = bytes.subspan(count);
  }
}

void ObjectWriter::send_part() {
  if (!upload_) {
    upload_ = object_store().begin_upload(url_);
  }
  Part& part = sending_.emplace_back(std::exchange(filling_, {}));
  part.tag = start_requests([&upload = *upload_, &part, number = tags_.size() + sending_.size()] {
    return object_store().put_part(upload, static_cast<int>(number), part.content);
  });
  if (sending_.size() > parts_in_flight) {
    await_oldest_part();
  }
  filling_.reserve(part_size_);
}

// Its buffer is filled next.
void ObjectWriter::await_oldest_part() {
  tags_.push_back(sending_.front().tag.get());
  filling_ = std::move(sending_.front().content);
  filling_.clear();
  sending_.pop_front();
  mark_progress();
}

std::string ObjectWriter::finish() {
  if (upload_) {
    send_part();
  }
  while (!sending_.empty()) {
    await_oldest_part();
  }
  const std::optional<std::string> version = upload_ ? object_store().complete(*upload_, tags_, no_object)
                                                     : object_store().put(url_, filling_, no_object);
  if (!version) {
    throw failure("cannot write {}: another writer has written it, or has aborted the upload", url_.string());
  }
  upload_.reset();
  return *version;
}

// A part must be copied within the time that a request may stall.
void copy_object(const fs::path& source, int64_t bytes, const fs::path& target) {
  ObjectStore& store = object_store();
  if (bytes == 0) {
    store.put(target, "", std::nullopt);
    return;
  }
  const int64_t size = part_size_for(bytes, 8 * part_bytes);
  const Upload upload = store.begin_upload(target);
  std::vector<std::string> tags(ceil_div(bytes, size));
  for_each_in_parallel(tags.size(), [&](size_t index) {
    const int64_t start = static_cast<int64_t>(index) * size;
    tags[index] = store.copy_part(upload, static_cast<int>(index) + 1, source,
                                  tags.size() == 1 ? Range() : Range{start, std::min(bytes, start + size)});
  });
  if (!store.complete(upload, tags, std::nullopt)) {
    throw failure("cannot write {}: the upload has been aborted", target.string());
  }
}

void upload_file(const fs::path& file, const fs::path& url) {
  const File source(file, File::Mode::read);
  ObjectWriter writer(url, source.size());
  read_in_order(source, [&](std::span<const std::byte> bytes) { writer.write(bytes); });
  writer.finish();
}

void read_in_order(const Reader& reader, const std::function<void(std::span<const std::byte>)>& use) {
  const int64_t size = reader.size();
  reader.will_read({0, size});
  std::vector<std::byte> buffer(std::min(mebibyte, size));
  for (int64_t start = 0; start < size; start += mebibyte) {
    const auto chunk = std::span(buffer).first(std::min(mebibyte, size - start));
    reader.read(start, chunk);
    use(chunk);
  }
}

}  // namespace braid
