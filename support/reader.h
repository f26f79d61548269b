// Random access to the bytes of a file, or of an object in a bucket.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "support/range.h"

namespace braid {

/// Every failure throws an error that names the path. Any thread may read.
class Reader {
 public:
  Reader() = default;
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  virtual ~Reader() = default;

  virtual const std::filesystem::path& path() const = 0;
  virtual int64_t size() const = 0;
  /// Fills `bytes` from `offset` on. The content ending first is an error.
  virtual void read(int64_t offset, std::span<std::byte> bytes) const = 0;

  /// Announces a range, so that remote storage can fetch it ahead of time. One thread must then read the
  /// announced ranges, in the same order.
  virtual void will_read(Range /*bytes*/) const {}
};

}  // namespace braid
