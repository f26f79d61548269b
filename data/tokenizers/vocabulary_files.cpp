// The formats from before tokenizer.json, in which a class of transformers supplies all but the vocabulary.
#include <fmt/ranges.h>

#include <algorithm>

#include "data/tokenizers/assembly.h"

namespace braid::data::text {
namespace {

using Ids = std::map<std::string, Token>;

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const size_t end = std::min(text.find('\n'), text.size());
    lines.push_back(trim_end(text.substr(0, end), [](char32_t c) { return c == '\r' || c == ' '; }));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return lines;
}

bool is_among(std::string_view family, std::initializer_list<std::string_view> families) {
  return std::ranges::find(families, family) != families.end();
}

Error unknown_family(const TokenizerSettings& settings) {
  return bad_input(
      "it belongs to a tokenizer of the kind {}, whose rules are not in these files; load that with "
      "transformers and save it, which writes a tokenizer.json",
      excerpt(settings.family));
}

void assume_present(TokenizerSettings& settings, const Ids& ids,
                    const std::map<std::string, std::string>& names) {
  for (const auto& [name, content] : names) {
    if (ids.contains(content)) {
      settings.assume(name, content);
    }
  }
}

// Puts the special tokens of these names around a text. An empty name is none.
std::string post_processor(const TokenizerSettings& settings, const Ids& ids, const std::string& before,
                           const std::string& after) {
  std::vector<std::string> parts;
  std::vector<std::string> definitions;
  const auto add = [&](const std::string& name) {
    if (name.empty()) {
      return;
    }
    const auto token = settings.named.find(name);
    if (token == settings.named.end() || !ids.contains(token->second.content)) {
      throw bad_input("it lacks the {} that goes around each text; name one in tokenizer_config.json", name);
    }
    parts.push_back(fmt::format(R"({{"SpecialToken": {{"id": "{}", "type_id": 0}}}})", name));
    definitions.push_back(fmt::format(R"("{0}": {{"id": "{0}", "ids": [{1}], "tokens": [{2}]}})", name,
                                      ids.at(token->second.content), in_quotes(token->second.content)));
  };
  add(before);
  parts.emplace_back(R"({"Sequence": {"id": "A", "type_id": 0}})");
  add(after);
  std::vector<std::string> pair = parts;
  pair.emplace_back(R"({"Sequence": {"id": "B", "type_id": 1}})");
  if (!after.empty()) {
    pair.push_back(parts.back());
  }
  return fmt::format(
      R"({{"type": "TemplateProcessing", "single": [{}], "pair": [{}], "special_tokens": {{{}}}}})",
      fmt::join(parts, ", "), fmt::join(pair, ", "), fmt::join(definitions, ", "));
}

}  // namespace

std::string convert_merges(std::string_view vocab_json, std::string_view merges_txt,
                           TokenizerSettings& settings) {
  const bool is_roberta = is_among(settings.family, {"roberta", "bart"});
  const bool is_opt = settings.family == "opt";
  if (!is_roberta && !is_opt && !is_among(settings.family, {"", "gpt2", "gpt_neo", "gptj"})) {
    throw unknown_family(settings);
  }
  Ids ids;
  JsonValue::parse(vocab_json).each_member([&](const std::string& token, const JsonValue& id) {
    ids[token] = token_id_from(id);
  });
  if (is_roberta && ids.contains("<mask>")) {
    settings.named.emplace("mask_token", AddedToken{.content = "<mask>", .strips_left = true});
  }
  if (is_roberta || is_opt) {
    assume_present(settings, ids,
                   {{"bos_token", is_opt ? "</s>" : "<s>"},
                    {"eos_token", "</s>"},
                    {"unk_token", "<unk>"},
                    {"pad_token", "<pad>"}});
  }
  for (const char* name : {"bos_token", "eos_token", "unk_token"}) {
    assume_present(settings, ids, {{name, "<|endoftext|>"}});
  }

  require_utf8(merges_txt, "merges.txt");
  std::vector<std::string> merges;
  for (const std::string_view line : lines_of(merges_txt)) {
    if (!line.empty() && !line.starts_with("#version")) {
      merges.push_back(in_quotes(line));
    }
  }
  const std::string byte_level =
      fmt::format(R"({{"type": "ByteLevel", "add_prefix_space": {}, "trim_offsets": true}})",
                  settings.flag_or("add_prefix_space", false));
  const bool has_prefix = is_roberta || settings.flag_or("add_bos_token", is_opt);
  return fmt::format(
      R"({{
  "version": "1.0",
  "added_tokens": [],
  "pre_tokenizer": {0},
  "post_processor": {1},
  "decoder": {0},
  "model": {{"type": "BPE", "vocab": {2}, "merges": [{3}]}}
}}
)",
      byte_level, post_processor(settings, ids, has_prefix ? "bos_token" : "", is_roberta ? "eos_token" : ""),
      vocab_json, fmt::join(merges, ", "));
}

std::string convert_word_list(std::string_view vocab_txt, TokenizerSettings& settings) {
  if (!is_among(settings.family, {"", "bert", "distilbert", "electra"})) {
    throw unknown_family(settings);
  }
  require_utf8(vocab_txt, "it");
  Ids ids;
  Token next = 0;
  for (const std::string_view line : lines_of(vocab_txt)) {
    ids[std::string(line)] = next++;
  }
  assume_present(
      settings, ids,
      {{"pad_token", "[PAD]"}, {"cls_token", "[CLS]"}, {"sep_token", "[SEP]"}, {"mask_token", "[MASK]"}});
  settings.assume("unk_token", "[UNK]");

  std::vector<std::string> entries;
  for (const auto& [token, id] : ids) {
    entries.push_back(fmt::format("{}: {}", in_quotes(token), id));
  }
  const bool lowers = settings.flag_or("do_lower_case", true);
  return fmt::format(R"({{
  "version": "1.0",
  "added_tokens": [],
  "normalizer": {{"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": {},
                 "strip_accents": {}, "lowercase": {}}},
  "pre_tokenizer": {{"type": "BertPreTokenizer"}},
  "post_processor": {},
  "decoder": {{"type": "WordPiece", "prefix": "##", "cleanup": true}},
  "model": {{"type": "WordPiece", "unk_token": {}, "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": {{{}}}}}
}}
)",
                     settings.flag_or("tokenize_chinese_chars", true),
                     settings.flag_or("strip_accents", lowers), lowers,
                     post_processor(settings, ids, "cls_token", "sep_token"),
                     in_quotes(settings.named.at("unk_token").content), fmt::join(entries, ", "));
}

}  // namespace braid::data::text
