// Turns the bytes of a text file into UTF-8. A byte order mark says that they are UTF-16, and is dropped.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace braid {

/// A file's encoding, from its byte order mark.
struct Encoding {
  explicit Encoding(std::string_view head);

  int64_t mark_bytes = 0;
  bool is_utf16 = false;
  bool is_big_endian = false;
};

/// Decodes the next bytes of a file, from after its mark. It leaves in `bytes` the start of a UTF-16
/// character that has not ended, which is bad input if they are the last. UTF-8 is passed on unchecked.
std::string decode(const Encoding& encoding, std::string& bytes, bool are_last,
                   const std::filesystem::path& path);

/// The limit of a file that people type, such as a job file.
inline constexpr int64_t max_config_bytes = int64_t{4} << 20;

/// Reads such a file, with \n ending each line. One that is over the limit is bad input, and is not read.
std::string read_text_file(const std::filesystem::path& path, int64_t most_bytes = max_config_bytes);

}  // namespace braid
