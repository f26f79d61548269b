#include <utility>

#include "data/tokenizers/characters/unicode.h"
#include "data/tokenizers/pipeline/matcher.h"
#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

/// What becomes of a delimiter.
enum class Behavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

Behavior behavior_from(const JsonValue& entry) {
  const std::string name = entry.string_or("Isolated");
  if (name == "Removed") {
    return Behavior::removed;
  }
  if (name == "Isolated") {
    return Behavior::isolated;
  }
  if (name == "MergedWithPrevious") {
    return Behavior::merged_with_previous;
  }
  if (name == "MergedWithNext") {
    return Behavior::merged_with_next;
  }
  if (name == "Contiguous") {
    return Behavior::contiguous;
  }
  throw unsupported_value(entry, "Removed, Isolated, MergedWithPrevious, MergedWithNext and Contiguous");
}

// Receives the matches in a piece in order, and emits its words.
class TextSplitter {
 public:
  /// If `is_inverted`, the delimiters are what lies between the matches.
  TextSplitter(Piece piece, Behavior behavior, bool is_inverted, const PieceSink& sink)
      : piece_(piece), behavior_(behavior), is_inverted_(is_inverted), sink_(sink) {}

  void match(Extent extent) {
    if (extent.begin > word_.end) {
      take(extent.begin, is_inverted_);
    }
    take(extent.end, !is_inverted_);
  }

  void finish() {
    if (piece_.text.size() > word_.end) {
      take(piece_.text.size(), is_inverted_);
    }
    cut();
  }

 private:
  void take(size_t end, bool is_delimiter) {
    const bool joins = (behavior_ == Behavior::merged_with_previous && is_delimiter && !was_delimiter_) ||
                       (behavior_ == Behavior::merged_with_next && !is_delimiter && was_delimiter_) ||
                       (behavior_ == Behavior::contiguous && is_delimiter == was_delimiter_);
    if (!joins) {
      cut();
    }
    word_.end = end;
    was_delimiter_ = is_delimiter;
  }

  void cut() {
    const bool is_removed = behavior_ == Behavior::removed && was_delimiter_;
    if (word_.end > word_.begin && !is_removed) {
      sink_(piece_.part(word_));
    }
    word_.begin = word_.end;
  }

  Piece piece_;
  Behavior behavior_;
  bool is_inverted_;
  const PieceSink& sink_;
  Extent word_;
  bool was_delimiter_ = false;
};

PreTokenizer split_by_pattern(Pattern pattern, Behavior behavior, bool is_inverted = false) {
  return [pattern = std::move(pattern), behavior, is_inverted](Piece piece, const PieceSink& sink) {
    TextSplitter splitter(piece, behavior, is_inverted, sink);
    each_match(pattern, piece.text, [&](Extent match) { splitter.match(match); });
    splitter.finish();
  };
}

template <bool (*is_delimiter)(char32_t)>
PreTokenizer split_by_character(Behavior behavior) {
  return [behavior](Piece piece, const PieceSink& sink) {
    TextSplitter splitter(piece, behavior, false, sink);
    for (size_t at = 0; at < piece.text.size();) {
      const size_t begin = at;
      if (is_delimiter(next_character(piece.text, at))) {
        splitter.match({begin, at});
      }
    }
    splitter.finish();
  };
}

// In ASCII the symbols count too.
bool is_punctuation(char32_t c) {
  if (c < 0x80) {
    return (c > ' ' && c < '0') || (c > '9' && c < 'A') || (c > 'Z' && c < 'a') || (c > 'z' && c < 0x7F);
  }
  const Category category = category_of(c);
  return category == Category::punctuation || category == Category::connector;
}

bool is_number(char32_t c) {
  if (c < 0x80) {
    return c >= '0' && c <= '9';
  }
  const Category category = category_of(c);
  return category == Category::digit || category == Category::letter_number ||
         category == Category::other_number;
}

PreTokenizer chain(PreTokenizer first, PreTokenizer second) {
  return [first = std::move(first), second = std::move(second)](Piece piece, const PieceSink& sink) {
    first(piece, [&](Piece part) { second(part, sink); });
  };
}

void keep_whole(Piece piece, const PieceSink& sink) { sink(piece); }

void start_with_space(Piece piece, const PieceSink& sink) {
  if (piece.text.starts_with(' ')) {
    return sink(piece);
  }
  sink({std::string(" ").append(piece.text), piece.is_first});
}

void spell_bytes(Piece piece, const PieceSink& sink) {
  const auto& alphabet = byte_alphabet();
  std::string spelled;
  for (const unsigned char byte : piece.text) {
    append_character(spelled, alphabet[byte]);
  }
  sink({spelled, piece.is_first});
}

PreTokenizer byte_level(const JsonValue& entry) {
  constexpr std::string_view words =
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  PreTokenizer result = spell_bytes;
  if (entry["use_regex"].boolean_or(true)) {
    result = chain(split_by_pattern(compile_pattern(words), Behavior::isolated), result);
  }
  return entry["add_prefix_space"].boolean_or(true) ? chain(start_with_space, result) : result;
}

PreTokenizer metaspace_split(const Metaspace& rules) {
  PreTokenizer mark_spaces = [rules](Piece piece, const PieceSink& sink) {
    const bool is_due = rules.prepend == Metaspace::Prepend::always ||
                        (rules.prepend == Metaspace::Prepend::first && piece.is_first);
    const bool is_marked = piece.text.starts_with(' ') || piece.text.starts_with(rules.replacement);
    std::string marked = is_due && !is_marked ? rules.replacement : "";
    for (const char byte : piece.text) {
      if (byte == ' ') {
        marked += rules.replacement;
      } else {
        marked += byte;
      }
    }
    sink({marked, piece.is_first});
  };
  if (!rules.splits) {
    return mark_spaces;
  }
  return chain(mark_spaces, split_by_pattern(literal_pattern(rules.replacement), Behavior::merged_with_next));
}

PreTokenizer unicode_split(const JsonValue& entry, const std::string& type) {
  if (type == "Whitespace") {
    return chain(split_by_character<is_space>(Behavior::removed),
                 split_by_character<is_word_character>(Behavior::contiguous));
  }
  if (type == "BertPreTokenizer") {
    return chain(split_by_character<is_space>(Behavior::removed),
                 split_by_character<is_punctuation>(Behavior::isolated));
  }
  if (type == "Punctuation") {
    return split_by_character<is_punctuation>(behavior_from(entry["behavior"]));
  }
  if (type == "Digits") {
    return split_by_character<is_number>(entry["individual_digits"].boolean_or(false) ? Behavior::isolated
                                                                                      : Behavior::contiguous);
  }
  throw unsupported_value(
      entry["type"],
      "ByteLevel, Split, Metaspace, Whitespace, WhitespaceSplit, BertPreTokenizer, Digits and Punctuation");
}

PreTokenizer pre_tokenizer_step(const JsonValue& entry) {
  const std::string type = entry["type"].string();
  if (type == "ByteLevel") {
    return byte_level(entry);
  }
  if (type == "Metaspace") {
    return metaspace_split(Metaspace(entry));
  }
  if (type == "WhitespaceSplit") {
    return split_by_character<is_space>(Behavior::removed);
  }
  if (type == "Split") {
    return split_by_pattern(pattern_from(entry["pattern"]), behavior_from(entry["behavior"]),
                            entry["invert"].boolean_or(false));
  }
  PreTokenizer step = unicode_split(entry, type);
  require_unicode_tables();
  return step;
}

Metaspace::Prepend prepend_from(const JsonValue& entry) {
  const std::string scheme = entry["prepend_scheme"].string_or("always");
  if (scheme == "never" || !entry["add_prefix_space"].boolean_or(true)) {
    return Metaspace::Prepend::never;
  }
  if (scheme == "first") {
    return Metaspace::Prepend::first;
  }
  if (scheme == "always") {
    return Metaspace::Prepend::always;
  }
  throw unsupported_value(entry["prepend_scheme"], "always, first and never");
}

}  // namespace

const std::array<char32_t, 256>& byte_alphabet() {
  static constexpr auto alphabet = [] {
    std::array<char32_t, 256> characters{};
    char32_t spare = 0x100;
    for (char32_t byte = 0; byte < characters.size(); ++byte) {
      const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      characters[byte] = is_visible ? byte : spare++;
    }
    return characters;
  }();
  return alphabet;
}

Metaspace::Metaspace(const JsonValue& entry)
    : replacement(entry["replacement"].string()),
      prepend(prepend_from(entry)),
      splits(entry["split"].boolean_or(true)) {
  if (count_characters(replacement) != 1) {
    throw entry["replacement"].error("it must be one character");
  }
}

PreTokenizer pre_tokenizer_from(const JsonValue& entry) {
  PreTokenizer result;
  int rewriters = 0;
  for (const JsonValue& step : steps_of(entry, "pretokenizers")) {
    // Each of these can double the text.
    const std::string type = step["type"].string();
    if ((type == "ByteLevel" || type == "Metaspace") && ++rewriters > 4) {
      throw step["type"].error("only four steps may be ByteLevel or Metaspace");
    }
    result = result ? chain(std::move(result), pre_tokenizer_step(step)) : pre_tokenizer_step(step);
  }
  return result ? result : keep_whole;
}

}  // namespace braid::data::text
