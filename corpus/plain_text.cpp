#include "corpus/plain_text.h"

#include "corpus/cache.h"
#include "corpus/cuts.h"
#include "corpus/mistyped.h"
#include "corpus/paths.h"
#include "corpus/workers.h"

namespace braid {
namespace {

void tokenize(const Paths& files, const Recipe& recipe, std::span<const Token> separator, int64_t piece_bytes,
              const BatchSink& sink) {
  const Tokenizer& tokenizer = *recipe.tokenizer;
  auto unread = files.begin();
  std::optional<Cutter> cutter;
  const auto next = [&]() -> std::optional<Passage> {
    if (!cutter && unread == files.end()) return std::nullopt;
    if (!cutter) cutter.emplace(*unread++, tokenizer, piece_bytes);
    Passage piece = cutter->next();
    if (piece.is_last) cutter.reset();
    return piece;
  };

  size_t files_left = files.size();
  const auto write = [&](const EncodedPiece& encoded) {
    TokenBatch batch = empty_batch(recipe);
    batch.add_tokens(encoded.ids);
    if (encoded.piece.is_last && --files_left > 0) batch.add_tokens(separator);
    sink(batch, encoded.piece.end.offset - encoded.piece.begin.offset);
  };

  // A piece is held back until the next one has confirmed the cut between them.
  std::optional<EncodedPiece> held;
  const auto confirm = [&](EncodedPiece encoded) {
    if (held && held->end_agrees && encoded.begin_agrees) {
      write(*held);
    } else if (held) {
      encoded = encode_together(held->piece, encoded.piece, tokenizer);
    }
    held = std::move(encoded);
  };
  map_in_order(next, [&](const Passage& piece) { return encode_piece(piece, tokenizer); }, confirm);
  if (held) write(*held);
}

}  // namespace

Corpus open_plain_text(const Paths& files, const Recipe& recipe, int64_t piece_bytes) {
  for (const std::filesystem::path& file : files) {
    refuse_if_suspect(File(file, File::Mode::read), DataFormat::text);
  }
  std::vector<Token> separator;
  if (files.size() > 1) separator = {end_token_of(recipe, "between two files of text")};
  const Preparation preparation{
      .files = files,
      .options = {"text", separator.empty() ? "" : std::to_string(separator.front())},
      .run = [&](const BatchSink& sink) { tokenize(files, recipe, separator, piece_bytes, sink); }};
  Corpus corpus;
  corpus.tokens = cached(preparation, recipe, corpus.notes).tokens;
  return corpus;
}

}  // namespace braid
