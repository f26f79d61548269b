#include "data/tokenizers/characters/unicode.h"
#include "data/tokenizers/pipeline/matcher.h"
#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

// Accents, and with `all_marks` the marks that take space or enclose too.
std::string without_accents(std::string_view text, bool all_marks) {
  if (is_ascii(text)) {
    return std::string(text);
  }
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    const Category category = category_of(character);
    if (category == Category::accent || (all_marks && category == Category::other_mark)) {
      continue;
    }
    append_character(result, character);
  }
  return result;
}

// The library's ranges, which leave out U+2B820 to U+2B91F.
bool is_chinese(char32_t c) {
  return (c >= 0x3400 && c <= 0x4DBF) || (c >= 0x4E00 && c <= 0x9FFF) || (c >= 0xF900 && c <= 0xFAFF) ||
         (c >= 0x20000 && c <= 0x2A6DF) || (c >= 0x2A700 && c <= 0x2B81F) || (c >= 0x2B920 && c <= 0x2CEAF) ||
         (c >= 0x2F800 && c <= 0x2FA1F);
}

bool is_litter(char32_t c) {
  if (c < 0x7F) {
    return c < ' ' && c != '\t' && c != '\n' && c != '\r';
  }
  return c == 0xFFFD || category_of(c) == Category::control;
}

Normalizer bert_normalizer(const JsonValue& entry) {
  const bool cleans = entry["clean_text"].boolean_or(true);
  const bool spaces_chinese = entry["handle_chinese_chars"].boolean_or(true);
  const bool lowers = entry["lowercase"].boolean_or(true);
  const bool strips_accents = entry["strip_accents"].boolean_or(lowers);
  return [=](std::string_view text) {
    std::string result;
    result.reserve(text.size());
    for (size_t at = 0; at < text.size();) {
      const char32_t character = next_character(text, at);
      if (cleans && is_litter(character)) {
        continue;
      }
      const bool is_spaced = spaces_chinese && is_chinese(character);
      if (is_spaced) {
        result += ' ';
      }
      append_character(result, cleans && is_space(character) ? ' ' : character);
      if (is_spaced) {
        result += ' ';
      }
    }
    if (strips_accents) {
      result = without_accents(to_normal_form(result, NormalForm::nfd), false);
    }
    return lowers ? to_lower_case(result) : result;
  };
}

Normalizer normal_form(NormalForm form) {
  return [form](std::string_view text) { return to_normal_form(text, form); };
}

Normalizer unicode_step(const JsonValue& entry, const std::string& type) {
  if (type == "NFC") {
    return normal_form(NormalForm::nfc);
  }
  if (type == "NFD") {
    return normal_form(NormalForm::nfd);
  }
  if (type == "NFKC") {
    return normal_form(NormalForm::nfkc);
  }
  if (type == "NFKD") {
    return normal_form(NormalForm::nfkd);
  }
  if (type == "Lowercase") {
    return to_lower_case;
  }
  if (type == "StripAccents") {
    return [](std::string_view text) { return without_accents(text, true); };
  }
  if (type == "BertNormalizer") {
    return bert_normalizer(entry);
  }
  if (type == "Precompiled") {
    return precompiled_normalizer(entry["precompiled_charsmap"]);
  }
  throw unsupported_value(
      entry["type"],
      "NFC, NFD, NFKC, NFKD, Lowercase, Strip, StripAccents, Replace, Prepend, BertNormalizer and "
      "Precompiled");
}

Normalizer normalizer_step(const JsonValue& entry) {
  const std::string type = entry["type"].string();
  if (type == "Replace") {
    return [pattern = pattern_from(entry["pattern"]), content = entry["content"].string()](
               std::string_view text) { return replace_matches(text, pattern, content); };
  }
  if (type == "Prepend") {
    return [start = entry["prepend"].string()](std::string_view text) {
      return text.empty() ? std::string() : start + std::string(text);
    };
  }
  if (type == "Strip") {
    return [left = entry["strip_left"].boolean_or(true),
            right = entry["strip_right"].boolean_or(true)](std::string_view text) {
      if (left) {
        text = trim_start(text, is_space);
      }
      return std::string(right ? trim_end(text, is_space) : text);
    };
  }
  Normalizer step = unicode_step(entry, type);
  require_unicode_tables();
  return step;
}

}  // namespace

Normalizer normalizer_from(const JsonValue& entry) {
  std::vector<Normalizer> steps;
  for (const JsonValue& step : steps_of(entry, "normalizers")) {
    steps.push_back(normalizer_step(step));
  }
  return [steps = std::move(steps)](std::string_view text) {
    std::string result(text);
    for (const Normalizer& step : steps) {
      result = step(result);
      limit_growth(text.size(), result.size());
    }
    return result;
  };
}

}  // namespace braid::data::text
