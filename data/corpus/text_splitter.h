// Splits a long text into pieces that can be tokenized in parallel, with the same ids as in one pass.
//
// A piece is encoded with a margin of its neighbours' text on each side, whose ids are then taken off. So a
// marker that the tokenizer puts before each input lands in the margin. A cut is made only where the margins
// alone show a boundary between tokens, and it is accepted only if both pieces then agree with them.
#pragma once

#include "data/tokenizers/tokenizer.h"
#include "support/files.h"

namespace braid::data {

/// One end of a piece.
struct PieceBoundary {
  int64_t offset = 0;
  int64_t margin_offset = 0;  ///< Where the text beyond it that is encoded along with the piece stops.
  std::vector<Token> margin_ids;
};

struct TextPiece {
  std::filesystem::path path;
  PieceBoundary begin;
  PieceBoundary end;
  bool is_last = false;  ///< Of its file.
};

/// Cuts a file of UTF-8, without its byte order mark, into pieces of about `piece_bytes`.
class TextSplitter {
 public:
  TextSplitter(const std::filesystem::path& path, const Tokenizer& tokenizer, int64_t piece_bytes);

  /// Must not be called after the last.
  TextPiece next();

 private:
  File file_;
  const Tokenizer& tokenizer_;
  int64_t piece_bytes_;
  PieceBoundary begin_;
};

struct EncodedPiece {
  TextPiece piece;
  std::vector<Token> ids;  ///< Without the margins'. They hold only if both ends agree.
  bool begin_agrees = false;
  bool end_agrees = false;
};

/// Invalid UTF-8 is bad input, by line and column.
EncodedPiece encode_piece(const TextPiece& piece, const Tokenizer& tokenizer);

/// Encodes two neighbouring pieces as one, after the cut between them was rejected.
EncodedPiece encode_together(const TextPiece& first, const TextPiece& second, const Tokenizer& tokenizer);

}  // namespace braid::data
