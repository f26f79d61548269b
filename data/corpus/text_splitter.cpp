#include "data/corpus/text_splitter.h"

#include <algorithm>
#include <utility>

#include "data/corpus/text_stream.h"
#include "support/encoding.h"
#include "support/units.h"

namespace braid::data {
namespace {

constexpr int64_t margin_bytes = 256;
constexpr int64_t search_bytes = 64;
constexpr int64_t max_piece_bytes = 16 * mebibyte;

int64_t start_of_text(const File& file) {
  return Encoding(bytes_at(file, 0, max_character_bytes)).mark_bytes;
}

// Lines are counted only now, so that the pieces need not be read in order.
Error first_invalid_utf8(const File& file) {
  TextPlace place;
  for (int64_t offset = start_of_text(file); offset < file.size();) {
    const std::string text = bytes_at(file, offset, mebibyte);
    const size_t valid = valid_utf8_length(text);
    if (valid == 0) {
      return invalid_utf8(file.path(), place, text[0]);
    }
    place.advance_over(std::string_view(text).substr(0, valid));
    offset += static_cast<int64_t>(valid);
  }
  return bad_input("{} changed while it was being read; start again", file.path().string());
}

std::vector<Token> encode(const File& file, int64_t begin, int64_t end, const Tokenizer& tokenizer) {
  const std::string text = bytes_at(file, begin, end - begin);
  if (valid_utf8_length(text) != text.size()) {
    throw first_invalid_utf8(file);
  }
  return tokenizer.encode(text);
}

int64_t next_character(const File& file, int64_t offset) {
  const std::string text = bytes_at(file, offset, max_character_bytes);
  return offset + (std::ranges::find_if_not(text, text::is_continuation) - text.begin());
}

bool starts_with(std::span<const Token> ids, std::span<const Token> start) {
  return ids.size() >= start.size() && std::ranges::equal(ids.first(start.size()), start);
}

bool ends_with(std::span<const Token> ids, std::span<const Token> end) {
  return ids.size() >= end.size() && std::ranges::equal(ids.last(end.size()), end);
}

struct Cut {
  PieceBoundary end;    ///< Of the piece before it.
  PieceBoundary begin;  ///< Of the piece after it.
};

std::optional<Cut> cut_near(const File& file, int64_t offset, const Tokenizer& tokenizer) {
  const int64_t from = next_character(file, offset - margin_bytes);
  const int64_t to = next_character(file, offset + search_bytes + margin_bytes);
  const std::vector<Token> around = encode(file, from, to, tokenizer);
  for (int64_t at = next_character(file, offset); at < offset + search_bytes;
       at = next_character(file, at + 1)) {
    const std::vector<Token> before = encode(file, from, at, tokenizer);
    if (!starts_with(around, before)) {
      continue;
    }
    return Cut{{at, to, {around.begin() + std::ssize(before), around.end()}}, {at, from, before}};
  }
  return std::nullopt;
}

Error uncuttable(const std::filesystem::path& path, int64_t offset) {
  return bad_input(
      "{}: the text from byte {} on cannot be tokenized in pieces of up to {}, as any cut would change its "
      "ids; break up its long runs without spaces, or use JSON Lines",
      path.string(), format_count(offset), format_bytes(max_piece_bytes));
}

}  // namespace

TextSplitter::TextSplitter(const std::filesystem::path& path, const Tokenizer& tokenizer, int64_t piece_bytes)
    : file_(path, File::Mode::read),
      tokenizer_(tokenizer),
      piece_bytes_(std::max(piece_bytes, 2 * margin_bytes)),
      begin_{start_of_text(file_), start_of_text(file_)} {}

TextPiece TextSplitter::next() {
  const int64_t size = file_.size();
  for (int64_t offset = begin_.offset + piece_bytes_; offset + 2 * margin_bytes < size;
       offset += piece_bytes_ / 8) {
    if (offset - begin_.offset > max_piece_bytes) {
      throw uncuttable(file_.path(), begin_.offset);
    }
    if (auto cut = cut_near(file_, offset, tokenizer_)) {
      return {file_.path(), std::exchange(begin_, cut->begin), cut->end};
    }
  }
  return {.path = file_.path(), .begin = begin_, .end = {size, size}, .is_last = true};
}

EncodedPiece encode_piece(const TextPiece& piece, const Tokenizer& tokenizer) {
  const File file(piece.path, File::Mode::read);
  std::vector<Token> ids = encode(file, piece.begin.margin_offset, piece.end.margin_offset, tokenizer);
  const bool begin_agrees = starts_with(ids, piece.begin.margin_ids);
  if (begin_agrees) {
    ids.erase(ids.begin(), ids.begin() + std::ssize(piece.begin.margin_ids));
  }
  const bool end_agrees = ends_with(ids, piece.end.margin_ids);
  if (end_agrees) {
    ids.resize(ids.size() - piece.end.margin_ids.size());
  }
  return {.piece = piece, .ids = std::move(ids), .begin_agrees = begin_agrees, .end_agrees = end_agrees};
}

EncodedPiece encode_together(const TextPiece& first, const TextPiece& second, const Tokenizer& tokenizer) {
  if (second.end.offset - first.begin.offset > max_piece_bytes) {
    throw uncuttable(first.path, first.begin.offset);
  }
  EncodedPiece both = encode_piece({first.path, first.begin, second.end, second.is_last}, tokenizer);
  if (!both.begin_agrees) {
    throw uncuttable(first.path, first.begin.offset);
  }
  return both;
}

}  // namespace braid::data
