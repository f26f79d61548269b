#include "fixture.h"

#include "fails_with.h"

#include <cstdlib>

namespace braid {

namespace fs = std::filesystem;

std::vector<data::Token> FakeTokenizer::encode(std::string_view text) const {
  ++calls;
  on_encode(text);
  std::vector<data::Token> tokens(text.size());
  for (size_t at = 0; at < text.size(); ++at) {
    tokens[at] = first_id + static_cast<uint8_t>(text[at]);
  }
  return tokens;
}

CorpusTest::CorpusTest() {
  std::string name = fs::temp_directory_path() / "braid-test-XXXXXX";
  folder_ = ::mkdtemp(name.data());
  recipe_ = {.vocab = 1000, .sequence = 100, .target_sequence = 100, .cache = folder_ / "cache"};
}

CorpusTest::~CorpusTest() { remove_tree(folder_); }

fs::path CorpusTest::write(const std::string& name, std::string_view content) const {
  fs::create_directories((folder_ / name).parent_path());
  File(folder_ / name, File::Mode::create).write(content);
  return folder_ / name;
}

testing::AssertionResult CorpusTest::refuses(std::string_view content,
                                             std::initializer_list<std::string> words) const {
  return fails(words, [&] {
    if (const data::Corpus corpus = open_with(content); corpus.tokens) {
      ids_of(corpus);
    }
  });
}

testing::AssertionResult fails(std::initializer_list<std::string> words, const std::function<void()>& action,
                               ExitStatus status) {
  return fails_with(status, words, action);
}

Ids ids_of(const data::Corpus& corpus) {
  Ids ids(corpus.tokens->size());
  corpus.tokens->read(0, ids);
  return ids;
}

std::string text_of(const data::Corpus& corpus) {
  const Ids ids = ids_of(corpus);
  return {ids.begin(), ids.end()};
}

Texts examples_of(const data::Corpus& corpus) {
  Texts texts;
  for (int64_t index = 0; index < corpus.examples->size(); ++index) {
    const data::MaskedTokens example = corpus.examples->read(index);
    std::string& text = texts.emplace_back();
    bool is_open = false;
    for (size_t at = 0; at < example.tokens.size(); ++at) {
      if (is_open != (example.loss_mask[at] != 0)) {
        text += (is_open = !is_open) ? '[' : ']';
      }
      text += static_cast<char>(example.tokens[at]);
    }
    if (is_open) {
      text += ']';
    }
  }
  return texts;
}

std::string repeated(std::string_view text, int times) {
  std::string all;
  for (int time = 0; time < times; ++time) {
    all += text;
  }
  return all;
}

}  // namespace braid
