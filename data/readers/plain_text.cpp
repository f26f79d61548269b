#include "data/readers/plain_text.h"

#include "data/corpus/cache.h"
#include "data/corpus/file_lock.h"
#include "data/corpus/paths.h"
#include "data/corpus/text_splitter.h"
#include "data/corpus/text_stream.h"
#include "data/corpus/thread_pool.h"
#include "data/corpus/wrong_format.h"
#include "support/machine.h"

namespace braid::data {
namespace {

// Text is cut into pieces by offset, so that of a compressed or UTF-16 file is first copied to the cache.
class PlainCopies {
 public:
  explicit PlainCopies(std::filesystem::path cache) : cache_(std::move(cache)) {}

  std::filesystem::path of(const std::filesystem::path& file) {
    Copy& copy = copies_.emplace_back(Copy{.original = file, .path = file});
    if (is_plain_utf8(File(file, File::Mode::read))) {
      return file;
    }
    copy.path = cache_ / (checksum_of(random_id()) + ".partial");
    copy.claim = FileLock::await(copy.path,
                                 std::filesystem::perms::group_all | std::filesystem::perms::others_all, "");
    File plain(copy.path, File::Mode::create);
    TextStream stream(file);
    for (std::string text = stream.read(); !text.empty(); text = stream.read()) {
      plain.write(text);
    }
    refuse_if_suspect(File(copy.path, File::Mode::read), DataFormat::text);
    return copy.path;
  }

  void release_oldest() { copies_.pop_front(); }

  Error about_originals(const Error& error) const {
    std::string message = error.what();
    for (const Copy& copy : copies_) {
      if (message.starts_with(copy.path.native())) {
        message.replace(0, copy.path.native().size(), copy.original);
      }
    }
    return {error.status(), message};
  }

 private:
  struct Copy {
    std::filesystem::path original;
    std::filesystem::path path;
    std::unique_ptr<FileLock> claim;
  };

  std::filesystem::path cache_;
  std::deque<Copy> copies_;
};

struct Delimiters {
  std::optional<Token> separator;     // It is put between two files.
  std::optional<Token> document_end;  // It ends a document within a file.
};

void add_documents(std::span<const Token> tokens, std::optional<Token> end, TokenBatch& batch) {
  for (auto found = std::ranges::find(tokens, end); found != tokens.end();
       found = std::ranges::find(tokens, end)) {
    const size_t count = found - tokens.begin() + 1;
    batch.add_tokens(tokens.first(count));
    batch.end_document();
    tokens = tokens.subspan(count);
  }
  batch.add_tokens(tokens);
}

void tokenize(const Paths& files, PlainCopies& copies, const CorpusRequirements& recipe,
              Delimiters delimiters, int64_t piece_bytes, const BatchSink& sink) {
  const Tokenizer& tokenizer = *recipe.tokenizer;
  const std::optional<Token> separator = delimiters.separator;
  auto unread = files.begin();
  std::optional<TextSplitter> splitter;
  const auto next = [&]() -> std::optional<TextPiece> {
    if (!splitter && unread == files.end()) {
      return std::nullopt;
    }
    if (!splitter) {
      splitter.emplace(copies.of(*unread++), tokenizer, piece_bytes);
    }
    TextPiece piece = splitter->next();
    if (piece.is_last) {
      splitter.reset();
    }
    return piece;
  };

  size_t files_left = files.size();
  const auto write = [&](const EncodedPiece& encoded) {
    TokenBatch batch = empty_batch(recipe);
    add_documents(encoded.ids, delimiters.document_end, batch);
    if (encoded.piece.is_last) {
      copies.release_oldest();
    }
    if (encoded.piece.is_last && --files_left > 0 && separator) {
      const bool has_separator = !encoded.ids.empty() && encoded.ids.back() == separator;
      batch.tally.had_own_frame = has_separator ? 1 : 0;
      if (!has_separator) {
        batch.add_tokens({&*separator, 1});
      }
    }
    if (encoded.piece.is_last && recipe.finds_documents) {
      batch.end_document();
    }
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
  map_in_order(next, [&](const TextPiece& piece) { return encode_piece(piece, tokenizer); }, confirm);
  if (held) {
    write(*held);
  }
}

}  // namespace

Corpus open_plain_text(const Paths& files, CorpusRequirements recipe, int64_t piece_bytes) {
  for (const std::filesystem::path& path : files) {
    if (const File file(path, File::Mode::read); is_plain_utf8(file)) {
      refuse_if_suspect(file, DataFormat::text);
    }
  }
  Delimiters delimiters;
  if (files.size() > 1 && recipe.tokenizer) {
    delimiters.separator = end_token_of(recipe, "between two files of text");
  }
  std::vector<std::string> options = {"text", std::to_string(delimiters.separator.value_or(-1))};
  if (recipe.finds_documents && (recipe.tokenizer || recipe.end_token)) {
    delimiters.document_end = end_token_of(recipe, "to tell where documents end");
    options.push_back(std::to_string(*delimiters.document_end));
  }
  if (!recipe.tokenizer) {
    recipe.tokenizer = byte_tokenizer();
  }
  const auto run = [&](const BatchSink& sink) {
    PlainCopies copies(recipe.cache);
    try {
      tokenize(files, copies, recipe, delimiters, piece_bytes, sink);
    } catch (const Error& error) {
      throw copies.about_originals(error);
    }
  };
  Corpus corpus;
  const CacheEntry entry =
      tokenize_with_cache({files, options, run, recipe.finds_documents}, recipe, corpus.notes);
  corpus.tokens = entry.tokens;
  corpus.tally = entry.tally;
  return corpus;
}

}  // namespace braid::data
