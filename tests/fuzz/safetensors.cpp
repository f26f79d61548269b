#include "checkpoints/format/safetensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "support/error.h"

namespace braid {
namespace {

// Whatever tensor a reader lists, it can read, whole and in part.
void read_all(const checkpoints::SafetensorsReader& reader) {
  for (const auto& [name, entry] : reader.entries()) {
    if (entry.shape.size() != 2 || element_count(entry.shape) == 0) {
      continue;
    }
    const int64_t rows = entry.shape[0];
    const int64_t columns = entry.shape[1];
    std::vector<std::byte> out(rows * columns * element_bytes(entry.type));
    reader.read(reader.entry(name, entry.shape), {{0, rows}, {0, columns}}, out.data(), columns);
    reader.read(entry, {{rows / 2, rows}, {columns / 2, columns}}, out.data(), columns);
  }
}

void try_to_read(std::string_view content) {
  static const int descriptor = ::memfd_create("input", 0);
  if (::ftruncate(descriptor, 0) != 0 || ::pwrite(descriptor, content.data(), content.size(), 0) < 0) {
    std::abort();
  }
  std::optional<checkpoints::SafetensorsReader> reader;
  try {
    reader.emplace("/proc/self/fd/" + std::to_string(descriptor));
  } catch (const Error&) {
    return;
  }
  read_all(*reader);
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string content(reinterpret_cast<const char*>(data), size);
  braid::try_to_read(content);
  // Most edits change the header's length, so each input is also tried as a header, with its length and some
  // data.
  braid::try_to_read(std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + content +
                     std::string(256, 'x'));
  return 0;
}
