// The tokenizer interface, and opening a Hugging Face or SentencePiece tokenizer.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.h"

namespace braid::data {

using Token = int32_t;

/// The tokens before, between and after two texts, as in [CLS] first [SEP] second [SEP].
struct TextFrame {
  std::vector<Token> prefix;
  std::vector<Token> separator;
  std::vector<Token> suffix;

  int64_t size() const { return std::ssize(prefix) + std::ssize(separator) + std::ssize(suffix); }
};

/// The tokens that stand for no text. A tokenizer may lack any of them.
struct SpecialTokens {
  std::optional<Token> begin;
  std::optional<Token> end;  ///< Ends a document or an answer. BERT's is its separator.
  std::optional<Token> pad;
  std::optional<Token> mask;
  std::optional<Token> first_sentinel;  ///< T5's `<extra_id_0>`. The later ones count down from it.
  std::vector<Token> prefix;            ///< What the tokenizer puts before a whole input, such as [CLS].
  std::vector<Token> suffix;            ///< And after it.
  std::vector<Token> all;               ///< Sorted.
  /// What it puts around a pair of texts. Empty if its template for pairs is of another form.
  std::optional<TextFrame> pair = TextFrame();
};

/// Turns text into token ids and back. Any number of threads may use one at once.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// The ids of valid UTF-8, without the prefix and the suffix. Special tokens in the text are recognised.
  virtual std::vector<Token> encode(std::string_view text) const = 0;
  /// Leaves out unknown ids, and special tokens unless it `keeps_specials`.
  virtual std::string decode(std::span<const Token> tokens, bool keeps_specials) const = 0;
  /// A token as its vocabulary spells it. Empty for an unknown id.
  virtual std::string spelling(Token id) const = 0;

  /// One more than the largest id.
  virtual int64_t size() const = 0;
  virtual const SpecialTokens& specials() const = 0;
  /// Whether a classifier's long texts lose their start instead of their end.
  virtual bool truncates_left() const { return false; }
  /// The source of the chat template that came with it, if one did.
  virtual std::optional<std::string> chat_template() const = 0;
  /// The text of a special token by the name that templates know it by, such as "eos_token".
  virtual std::optional<std::string> special_text(const std::string& name) const = 0;

  /// Differs if the ids could. It does not depend on where the files lie.
  virtual std::string fingerprint() const = 0;
  /// The files from which transformers' `AutoTokenizer` makes the same tokenizer.
  virtual FileSet files() const = 0;
};

/// Opens a `tokenizer.json`, a SentencePiece model, or a Hugging Face folder that has one. Whatever is
/// damaged or not supported is bad input, by name.
std::shared_ptr<const Tokenizer> open_tokenizer(const std::filesystem::path& path);
/// The same for a folder's files that are in memory. `folder` is for messages.
std::shared_ptr<const Tokenizer> open_tokenizer(const FileSet& files, const std::filesystem::path& folder);

/// The files that can hold a tokenizer, of which a folder's first counts.
inline constexpr std::array tokenizer_file_names = {"tokenizer.json", "tokenizer.model", "spiece.model",
                                                    "vocab.json", "vocab.txt"};
inline constexpr const char* tool_template_name = "additional_chat_templates/tool_use.jinja";
/// And those that are read beside it.
inline constexpr std::array tokenizer_companion_names = {"tokenizer_config.json",
                                                         "special_tokens_map.json",
                                                         "added_tokens.json",
                                                         "chat_template.jinja",
                                                         tool_template_name,
                                                         "merges.txt",
                                                         "config.json"};

/// Says how `other` differs from `base`, unless it is the same or only adds tokens.
std::optional<std::string> difference_between(const Tokenizer& base, const Tokenizer& other);

/// Each byte is its own token, and need not be valid UTF-8. The specials are ASCII's control codes: NUL pads,
/// ETX ends and SUB masks.
std::shared_ptr<const Tokenizer> byte_tokenizer();

}  // namespace braid::data
