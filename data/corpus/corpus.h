// Random access to the data files of every format. Memory does not grow with the files' size, and any number
// of threads may read at once.
#pragma once

#include "data/chat/chat.h"
#include "data/corpus/config.h"
#include "data/corpus/corpus_stats.h"

namespace braid::data {

/// A long sequence of token ids.
class TokenSource {
 public:
  virtual ~TokenSource() = default;

  virtual int64_t size() const = 0;
  /// Fills `tokens` from `start` on. An id outside the vocabulary is bad input.
  virtual void read(int64_t start, std::span<int64_t> tokens) const = 0;
  /// The positions from `begin` and before `end` at which a document starts, in increasing order. Without
  /// `CorpusRequirements::finds_documents`, each file counts as one document.
  virtual std::vector<int64_t> document_starts(int64_t begin, int64_t end) const {
    return begin == 0 && end > 0 ? std::vector<int64_t>{0} : std::vector<int64_t>();
  }
};

/// Prompt/completion pairs, chats, single documents or labelled texts, each of which fits the model.
class Examples {
 public:
  virtual ~Examples() = default;

  virtual int64_t size() const = 0;
  virtual MaskedTokens read(int64_t index) const = 0;
  /// The number of an example's tokens. It reads none of them.
  virtual int64_t length(int64_t index) const = 0;
  /// How many of its tokens after the first are in the loss mask. It reads only the mask.
  virtual int64_t target_count(int64_t index) const = 0;
  /// Its class, under `Objective::classification`.
  virtual int64_t label(int64_t index) const = 0;
};

/// Images of 32 × 32 pixels.
class Images {
 public:
  static constexpr int64_t side = 32;
  static constexpr int64_t bytes = 3 * side * side;

  virtual ~Images() = default;

  virtual int64_t size() const = 0;
  virtual int64_t classes() const = 0;
  /// Fills `pixels` with the red, green and blue planes, and gives the label. One that is not among the
  /// classes is bad input.
  virtual int64_t read(int64_t index, std::span<uint8_t, bytes> pixels) const = 0;
};

/// What a text model learns to predict, which decides the form of its examples. The values are part of
/// cache keys, so add new ones at the end.
enum class Objective {
  next_token,     ///< Up to `sequence` + 1 tokens. The first is never a target.
  masked_tokens,  ///< Documents alone: up to `sequence` tokens, with the tokenizer's prefix and suffix.
  /// A source of up to `sequence` tokens, with the prefix and the suffix, and then an answer of up to
  /// `target_sequence`. Documents must be packed.
  source_to_target,
  /// Preference pairs, for DPO. Example 2i is pair i's prompt with the chosen answer, and 2i + 1 is the same
  /// with the rejected one. Each has up to `sequence` + 1 tokens, and at least one target.
  preference,
  /// A text or two in the tokenizer's frame, of up to `sequence` tokens, and a label. The loss mask is empty.
  classification,
};

/// What the model needs of a corpus, and where to prepare it.
struct CorpusRequirements {
  Objective objective = Objective::next_token;
  int64_t vocab = 0;
  int64_t sequence = 0;
  int64_t target_sequence = 0;
  std::shared_ptr<const Tokenizer> tokenizer;  ///< Null for bytes.
  std::optional<Token> end_token;              ///< Instead of the tokenizer's.
  std::filesystem::path cache;                 ///< A folder, which is made when it is first needed.
  bool shows_progress = false;                 ///< On standard error.
  std::string date = todays_date();            ///< For chat templates.
  bool finds_documents = false;                ///< For `TokenSource::document_starts`.
  int64_t classes = 0;                         ///< Of a classifier.
  std::vector<std::string> class_names;        ///< One for each, or none.
};

/// One of the three is set.
struct Corpus {
  std::shared_ptr<const TokenSource> tokens;
  std::shared_ptr<const Examples> examples;
  std::shared_ptr<const Images> images;
  bool has_unchecked_ids = false;  ///< Nothing has yet checked its token ids against the vocabulary.
  std::string checksum;            ///< Covers all of its files.
  int64_t modified = 0;            ///< The latest time of any, in Unix seconds.
  std::vector<std::string> notes;  ///< For the user, such as how many examples were cut.
  std::vector<std::string> warnings;

  std::string schema;  ///< These three are only for records. For example, "chats in \"messages\"".
  std::optional<std::string> chat_template;  ///< The source of the one that is used.
  CorpusStats tally;
};

}  // namespace braid::data
