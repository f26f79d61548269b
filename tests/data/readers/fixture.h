// The fixture and the fake tokenizer that the tests of data readers share.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <functional>

#include "data/readers/open.h"
#include "support/files.h"

namespace braid {

using Ids = std::vector<int64_t>;
using Texts = std::vector<std::string>;

/// Each byte is a token, as in `byte_tokenizer`, but `<` is the prefix, `>` the suffix and `$` the end token.
struct FakeTokenizer : data::Tokenizer {
  data::SpecialTokens special_tokens = {.end = '$', .prefix = {'<'}, .suffix = {'>'}};
  data::Token first_id = 0;  ///< Is added to each byte.
  std::function<void(std::string_view)> on_encode = [](std::string_view) {};
  mutable std::atomic<int> calls = 0;

  std::vector<data::Token> encode(std::string_view text) const override;
  std::string decode(std::span<const data::Token> tokens, bool) const override {
    return {tokens.begin(), tokens.end()};
  }
  std::string spelling(data::Token id) const override { return {static_cast<char>(id)}; }
  int64_t size() const override { return first_id + 256; }
  const data::SpecialTokens& specials() const override { return special_tokens; }
  std::optional<std::string> chat_template() const override { return std::nullopt; }
  std::optional<std::string> special_text(const std::string&) const override { return std::nullopt; }
  std::string fingerprint() const override { return std::to_string(first_id); }
  FileSet files() const override { return {}; }
};

/// A folder of its own, and the settings that `open` uses.
class CorpusTest : public testing::Test {
 protected:
  CorpusTest();
  ~CorpusTest() override;

  std::filesystem::path write(const std::string& name, std::string_view content) const;
  data::Corpus open(const std::string& name) const {
    return data::open_corpus({folder_ / name}, config_, recipe_);
  }
  /// Writes the file "data", and opens it.
  data::Corpus open_with(std::string_view content) const { return open(write("data", content)); }
  testing::AssertionResult refuses(std::string_view content, std::initializer_list<std::string> words) const;

  std::filesystem::path folder_;
  std::shared_ptr<FakeTokenizer> fake_ = std::make_shared<FakeTokenizer>();
  data::CorpusConfig config_;
  data::CorpusRequirements recipe_;
};

/// Whether `action` throws an error with this status, whose message has all of `words`.
testing::AssertionResult fails(std::initializer_list<std::string> words, const std::function<void()>& action,
                               ExitStatus status = ExitStatus::bad_input);

Ids ids_of(const data::Corpus& corpus);
/// Its tokens, as bytes.
std::string text_of(const data::Corpus& corpus);
/// Each as text, with its answers in brackets.
Texts examples_of(const data::Corpus& corpus);
std::string repeated(std::string_view text, int times);

template <class Number>
std::string bytes_of(std::initializer_list<Number> numbers) {
  return {reinterpret_cast<const char*>(numbers.begin()), numbers.size() * sizeof(Number)};
}

}  // namespace braid
