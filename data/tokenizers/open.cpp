#include <algorithm>

#include "data/tokenizers/assembly.h"
#include "support/encoding.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

template <class Exists>
std::string tokenizer_file_in(const fs::path& folder, const Exists& exists) {
  const auto* const name = std::ranges::find_if(tokenizer_file_names, exists);
  if (name != tokenizer_file_names.end()) {
    return *name;
  }
  throw bad_input(
      "{} holds no tokenizer: it has no tokenizer.json, tokenizer.model, spiece.model, vocab.json or "
      "vocab.txt; download the model's tokenizer into it, or name another",
      folder.string());
}

text::TokenizerParts parts_from_merges(const std::string& vocab_json, const std::string& merges_txt,
                                       text::TokenizerSettings& settings) {
  text::TokenizerParts parts =
      text::parts_from_tokenizer_json(text::convert_merges(vocab_json, merges_txt, settings));
  // Between two texts, RoBERTa has its end token twice, and OPT its start token.
  parts.pair = TextFrame{
      .prefix = parts.prefix,
      .separator = parts.suffix.empty() ? parts.prefix : std::vector<Token>(2, parts.suffix.front()),
      .suffix = parts.suffix};
  return parts;
}

text::TokenizerParts parts_for(const fs::path& file, const FileSet& files,
                               text::TokenizerSettings& settings) {
  std::string content = files.at(file.filename());
  if (content.starts_with("version https://git-lfs")) {
    throw bad_input("it is a Git LFS pointer, and not the file itself; run `git lfs pull`");
  }
  if (file.filename() == "vocab.json") {
    if (!files.contains("merges.txt")) {
      throw bad_input("it has no merges.txt beside it; download that too");
    }
    return parts_from_merges(content, files.at("merges.txt"), settings);
  }
  if (file.filename() == "vocab.txt") {
    content = text::convert_word_list(content, settings);
  } else if (file.extension() != ".json" && !content.starts_with('{')) {
    return text::parts_from_sentence_piece(std::move(content), settings);
  }
  return text::parts_from_tokenizer_json(std::move(content));
}

std::shared_ptr<const Tokenizer> tokenizer_from(const fs::path& file, const FileSet& files,
                                                const NewTokens& tokens = {}) {
  text::TokenizerSettings settings = text::read_settings(files, file.parent_path());
  return text::with_subject(file.string(), [&] {
    text::TokenizerParts parts = parts_for(file, files, settings);
    parts.new_tokens = tokens;
    return text::assemble(std::move(parts), settings, file.string());
  });
}

}  // namespace

std::shared_ptr<const Tokenizer> open_tokenizer(const fs::path& path) {
  return open_tokenizer(path, NewTokens());
}

std::shared_ptr<const Tokenizer> open_tokenizer(const fs::path& path, const NewTokens& tokens) {
  const auto exists = [&](const char* name) { return !is_absent(path / name); };
  const fs::path file = is_folder(path) ? path / tokenizer_file_in(path, exists) : path;
  FileSet files{{file.filename(), read_bytes(file)}};
  for (const char* name : tokenizer_companion_names) {
    const fs::path companion = file.parent_path() / name;
    if (is_absent(companion)) {
      continue;
    }
    files[name] = companion.extension() == ".jinja" ? read_text_file(companion) : read_bytes(companion);
  }
  return tokenizer_from(file, files, tokens);
}

std::shared_ptr<const Tokenizer> open_tokenizer(const FileSet& files, const fs::path& folder) {
  const auto exists = [&](const char* name) { return files.contains(name); };
  return tokenizer_from(folder / tokenizer_file_in(folder, exists), files);
}

std::optional<std::string> difference_between(const Tokenizer& base, const Tokenizer& other) {
  for (Token id = 0; id < base.size(); ++id) {
    const std::string ours = base.spelling(id);
    const std::string theirs = other.spelling(id);
    if (ours.empty() || ours == theirs) {
      continue;
    }
    return fmt::format("its token {} is {}, not {}", id, theirs.empty() ? "missing" : text::excerpt(theirs),
                       text::excerpt(ours));
  }
  // One vocabulary can have other merges, or other rules for case, accents and digits.
  constexpr std::array probes = {"The quick brown fox", "Unbelievable transformations",
                                 "Caf\u00e9 na\u00efve", "It's 2024, at 12345.67"};
  for (const char* probe : probes) {
    const std::vector<Token> ids = other.encode(probe);
    const bool has_added_token = std::ranges::any_of(ids, [&](Token id) { return id >= base.size(); });
    if (!has_added_token && ids != base.encode(probe)) {
      return fmt::format("it splits {} into other tokens", text::in_quotes(probe));
    }
  }
  return std::nullopt;
}

}  // namespace braid::data
