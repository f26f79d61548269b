#include "data/tokenizers/assembly.h"

namespace braid::data::text {

// NOLINTNEXTLINE(performance-unnecessary-value-param)
TokenizerParts parts_from_sentence_piece(std::string /*file*/, TokenizerSettings& /*settings*/) {
  throw bad_input(
      "it is taken for a SentencePiece model, and this braid was built without SentencePiece; use the "
      "model's tokenizer.json, or build braid with libsentencepiece");
}

}  // namespace braid::data::text
