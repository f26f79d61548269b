#include "support/encoding.h"

#include <simdutf.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/files.h"
#include "support/units.h"

namespace braid {

Encoding::Encoding(std::string_view head) {
  const simdutf::encoding_type type = simdutf::BOM::check_bom(head.data(), head.size());
  mark_bytes = static_cast<int64_t>(simdutf::BOM::bom_byte_size(type));
  is_big_endian = type == simdutf::encoding_type::UTF16_BE;
  is_utf16 = is_big_endian || type == simdutf::encoding_type::UTF16_LE;
}

std::string decode(const Encoding& encoding, std::string& bytes, bool are_last,
                   const std::filesystem::path& path) {
  if (!encoding.is_utf16) {
    return std::exchange(bytes, {});
  }
  std::u16string units(bytes.size() / sizeof(char16_t), u'\0');
  std::memcpy(units.data(), bytes.data(), units.size() * sizeof(char16_t));
  if (encoding.is_big_endian) {
    simdutf::change_endianness_utf16(units.data(), units.size(), units.data());
  }
  units.resize(simdutf::trim_partial_utf16le(units.data(), units.size()));
  bytes.erase(0, units.size() * sizeof(char16_t));

  std::string text(3 * units.size(), '\0');
  text.resize(simdutf::convert_utf16le_to_utf8(units.data(), units.size(), text.data()));
  if (text.empty() != units.empty() || (are_last && !bytes.empty())) {
    throw bad_input("{} is not the UTF-16 that it claims to be; save it as UTF-8", path.string());
  }
  return text;
}

std::string read_text_file(const std::filesystem::path& path, int64_t most_bytes) {
  const std::unique_ptr<Reader> file = open_reader(path);
  if (const int64_t size = file->size(); size > most_bytes) {
    throw bad_input("{} has {} bytes, but the limit for such a file is {}; check that it is the right one",
                    path.string(), format_count(size), format_bytes(most_bytes));
  }
  std::string bytes = bytes_at(*file, 0, most_bytes);
  const Encoding encoding(bytes);
  std::string text = decode(encoding, bytes.erase(0, encoding.mark_bytes), /*are_last=*/true, path);
  if (text.find('\0') != std::string::npos) {
    throw bad_input("{} is not plain text; save it as UTF-8", path.string());
  }
  if (text.find('\n') != std::string::npos) {
    std::erase(text, '\r');
  }
  std::ranges::replace(text, '\r', '\n');
  return text;
}

}  // namespace braid
