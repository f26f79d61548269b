#include "support/encoding.h"

#include <algorithm>
#include <filesystem>

#include "support/error.h"

namespace braid {
namespace {

// A path is the standard library's one converter that needs no locale.
std::string from_utf16(const std::string& text, const std::string& source) {
  const size_t high = text.starts_with('\xFF') ? 1 : 0;
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(text[at]); };
  std::u16string units;
  for (size_t at = 2; at + 1 < text.size(); at += 2) {
    units += static_cast<char16_t>(byte(at + high) << 8 | byte(at + 1 - high));
  }
  try {
    return std::filesystem::path(units).string();
  } catch (const std::filesystem::filesystem_error&) {
    throw bad_input("{} is not the UTF-16 that it claims to be; save it as UTF-8", source);
  }
}

}  // namespace

std::string plain_text(std::string text, const std::string& source) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text = from_utf16(text, source);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.find('\0') != std::string::npos) throw bad_input("{} is not plain text; save it as UTF-8", source);
  if (text.find('\n') != std::string::npos) std::erase(text, '\r');
  std::ranges::replace(text, '\r', '\n');
  return text;
}

}  // namespace braid
