#include "data/corpus/text_stream.h"

#include <algorithm>

#include "support/units.h"

namespace braid::data {
namespace {

// Text shrinks to a third or so, and the most repetitive data to a hundredth.
constexpr int64_t max_expansion = 500;
constexpr int64_t bytes_always_allowed = gibibyte;

ChunkReader read_as_it_is(const std::filesystem::path& path) {
  return [file = std::make_shared<File>(path, File::Mode::read), offset = int64_t{0}]() mutable {
    std::string bytes = bytes_at(*file, offset, 256 * kibibyte);
    offset += std::ssize(bytes);
    return Chunk{std::move(bytes), offset};
  };
}

}  // namespace

void TextPlace::advance_over(std::string_view text) {
  if (const size_t last = text.rfind('\n'); last != std::string_view::npos) {
    line += std::ranges::count(text, '\n');
    column = 1;
    text.remove_prefix(last + 1);
  }
  column += static_cast<int64_t>(text::count_characters(text));
}

Error invalid_utf8(const std::filesystem::path& path, TextPlace place, char byte) {
  return bad_input(
      "{}:{}:{}: the byte 0x{:02X} is not valid UTF-8 there; convert the file from the encoding that it has, "
      "as in `iconv -f latin1 -t utf-8`, or copy it again if it is cut short",
      path.string(), place.line, place.column, static_cast<uint8_t>(byte));
}

std::optional<Compression> compression_of(const File& file) {
  const std::string head = bytes_at(file, 0, 4);
  if (head.starts_with("\x1F\x8B\x08")) {
    return Compression::gzip;
  }
  // The second is a skippable frame, with which pzstd starts.
  if (head == "\x28\xB5\x2F\xFD" || head == "\x50\x2A\x4D\x18") {
    return Compression::zstd;
  }
  return std::nullopt;
}

bool is_plain_utf8(const File& file) {
  return !compression_of(file) && !Encoding(bytes_at(file, 0, 4)).is_utf16;
}

TextStream::TextStream(std::filesystem::path path) : path_(std::move(path)) {
  const File file(path_, File::Mode::read);
  const std::optional<Compression> compression = compression_of(file);
  reader_ = compression ? decompress(path_, *compression) : read_as_it_is(path_);
  max_bytes_ = std::max(bytes_always_allowed, max_expansion * file.size());
}

std::string TextStream::read() {
  while (true) {
    const auto [bytes, file_offset] = reader_();
    file_offset_ = file_offset;
    bytes_ += std::ssize(bytes);
    if (bytes_ > max_bytes_) {
      throw bad_input(
          "{}: by byte {} it has expanded past the limit, which is {} or {} times its size; if that is "
          "expected, unpack it",
          path_.string(), format_count(file_offset), format_bytes(bytes_always_allowed), max_expansion);
    }
    undecoded_ += bytes;
    if (!encoding_) {
      undecoded_.erase(0, encoding_.emplace(undecoded_).mark_bytes);
    }
    std::string text = decode(*encoding_, undecoded_, /*are_last=*/bytes.empty(), path_);
    if (!text.empty() || bytes.empty()) {
      return text;
    }
  }
}

}  // namespace braid::data
