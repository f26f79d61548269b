// What the readers that use Arrow share.
#pragma once

#include <arrow/memory_pool.h>
#include <arrow/result.h>

#include <filesystem>

#include "support/error.h"
#include "support/units.h"

namespace braid::data {

/// What a file may expand to at one time.
inline constexpr int64_t max_arrow_bytes = gibibyte;

inline arrow::MemoryPool* arrow_pool() {
  static arrow::CappedMemoryPool pool(arrow::system_memory_pool(), max_arrow_bytes);
  return &pool;
}

/// `place` is such as "chats.parquet: row 7".
inline void require_ok(const arrow::Status& status, std::string_view place) {
  if (status.ok()) {
    return;
  }
  if (status.IsOutOfMemory()) {
    throw bad_input(
        "{}: it expands past the limit of {} at a time; write it in smaller batches, or copy it again if it "
        "is damaged",
        place, format_bytes(max_arrow_bytes));
  }
  const std::string& message = status.message();
  throw bad_input("{}: the file is damaged or cut short ({:.200}); copy it again", place,
                  message.substr(0, message.find('\n')));
}

template <class Value>
Value value_of(arrow::Result<Value> result, std::string_view place) {
  require_ok(result.status(), place);
  return std::move(result).ValueUnsafe();
}

}  // namespace braid::data
