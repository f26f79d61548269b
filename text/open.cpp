#include "support/files.h"
#include "text/assembly.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

fs::path tokenizer_file_in(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"}) {
    if (!is_absent(folder / name)) return folder / name;
  }
  throw bad_input(
      "{} holds no tokenizer: it has no tokenizer.json, tokenizer.model, spiece.model, vocab.json or "
      "vocab.txt; download the model's tokenizer into it, or name another",
      folder.string());
}

text::Recipe recipe_for(const fs::path& file, std::string content, text::Settings& settings) {
  if (content.starts_with("version https://git-lfs")) {
    throw bad_input("it is a Git LFS pointer, and not the file itself; run `git lfs pull`");
  }
  if (file.filename() == "vocab.json") {
    content = text::convert_merges(content, read_text(file.parent_path() / "merges.txt"), settings);
  } else if (file.filename() == "vocab.txt") {
    content = text::convert_word_list(content, settings);
  } else if (file.extension() != ".json" && !content.starts_with('{')) {
    return text::sentence_piece_recipe(std::move(content), settings);
  }
  return text::pipeline_recipe(std::move(content));
}

}  // namespace

std::shared_ptr<const Tokenizer> open_tokenizer(const fs::path& path) {
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? tokenizer_file_in(path) : path;
  std::string content = read_text(file);
  text::Settings settings = text::read_settings(file.parent_path());
  return text::about(file.string(), [&] {
    text::Recipe recipe = recipe_for(file, std::move(content), settings);
    return text::assemble(std::move(recipe), settings, file.string());
  });
}

}  // namespace braid
