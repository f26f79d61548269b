#include <fmt/ranges.h>

#include <random>

#include "data/readers/plain_text.h"
#include "fixture.h"

namespace braid::data {
namespace {

class Text : public CorpusTest {
 protected:
  Text() {
    config_.format = DataFormat::text;
    recipe_.tokenizer = fake_;
  }
};

TEST_F(Text, NothingIsAddedButTheEndTokenBetweenFiles) {
  write("1.txt", "\xEF\xBB\xBFone\r\n");
  write("2.txt", "two");
  EXPECT_EQ(text_of(open("?.txt")), "one\r\n$two");
  fake_->special_tokens.end.reset();
  EXPECT_EQ(text_of(open("2.txt")), "two");
  EXPECT_TRUE(fails({"between two files", "data.end_token"}, [&] { open("?.txt"); }));
}

TEST_F(Text, TheFirstInvalidByteIsNamedByLineAndColumn) {
  EXPECT_TRUE(refuses("a\nbé\xFF", {"data:2:3:", "0xFF", "iconv"}));
  for (const char* bad : {"\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82", "\x80"}) {
    EXPECT_TRUE(refuses(std::string("ab") + bad, {"data:1:3:"}));
  }
  const std::string lines = repeated("€€\n", 200'000);
  EXPECT_TRUE(refuses(lines + "€\xE9" + lines + "\xFF", {"data:200001:2:", "0xE9"}));
}

TEST_F(Text, NoPieceGrowsWithTheFile) {
  std::atomic<bool> saw_long_piece = false;
  fake_->on_encode = [&](std::string_view text) {
    if (text.size() > 300'000) {
      saw_long_piece = true;
    }
  };
  EXPECT_EQ(open_with(repeated("語", 400'000)).tokens->size(), 1'200'000);
  EXPECT_FALSE(saw_long_piece);
}

// The parts of a tokenizer.json, for each common kind of tokenizer.
struct Kind {
  std::string name;
  std::string normalizer;
  std::string pre_tokenizer;
  std::string model;
};

std::ostream& operator<<(std::ostream& out, const Kind& kind) { return out << kind.name; }

std::string vocabulary(std::vector<std::string> tokens, bool is_scored = false) {
  for (size_t id = 0; id < tokens.size(); ++id) {
    tokens[id] = is_scored ? fmt::format(R"(["{}", -{}])", tokens[id], 4 + static_cast<double>(id) / 8)
                           : fmt::format(R"("{}": {})", tokens[id], id);
  }
  return fmt::format("{}{}{}", is_scored ? '[' : '{', fmt::join(tokens, ", "), is_scored ? ']' : '}');
}

std::string bpe(const std::string& space) {
  return fmt::format(
      R"({{"type": "BPE", "unk_token": "?", "fuse_unk": true, "vocab": {1},
           "merges": ["a a", "aa aa", "a b", "{0} {0}", "{0} ab", "1 1", "11 1", "č Ċ"]}})",
      space,
      vocabulary({"?", "a", "b", "1", "č", "Ċ", "語", space, "aa", "aaaa", "ab", space + space, space + "ab",
                  "11", "111", "čĊ"}));
}

std::vector<Kind> kinds() {
  const std::string bytes = R"({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false})";
  return {
      {"Gpt2", "null", R"({"type": "ByteLevel", "add_prefix_space": false})", bpe("Ġ")},
      {"PrefixSpace", "null", R"({"type": "ByteLevel", "add_prefix_space": true})", bpe("Ġ")},
      {"DigitsInThrees", "null",
       R"({"type": "Sequence", "pretokenizers": [{"type": "Split", "behavior": "Isolated", "invert": false,
           "pattern": {"Regex": " ?\\p{L}+|\\p{N}{1,3}|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}}, )" +
           bytes + "]}",
       bpe("Ġ")},
      {"Llama",
       R"({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
           {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})",
       "null", bpe("▁")},
      {"T5", "null",
       R"({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"},
           {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]})",
       R"({"type": "Unigram", "unk_id": 0, "vocab": )" +
           vocabulary({"?", "▁", "a", "b", "1", "語", "▁a", "ab", "ba", "▁ab", "a1"}, true) + "}"},
      {"Bert", R"({"type": "BertNormalizer", "lowercase": true})", R"({"type": "BertPreTokenizer"})",
       R"({"type": "WordPiece", "unk_token": "?", "continuing_subword_prefix": "##",
           "max_input_chars_per_word": 100, "vocab": )" +
           vocabulary({"?", "a", "b", "1", "語", "ab", "##a", "##b", "##1", "##ab"}) + "}"}};
}

// Some of the words come in runs that are longer than a piece.
std::string random_text(const std::vector<std::string>& words) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::string text;
  while (text.size() < 60'000) {
    const std::string& word = words[random() % words.size()];
    text += repeated(word, random() % 400 == 0 ? static_cast<int>(random() % 1500) : 1);
  }
  return text;
}

class Pieces : public CorpusTest, public testing::WithParamInterface<Kind> {};

TEST_P(Pieces, GiveTheIdsOfTheWholeFile) {
  const Kind& kind = GetParam();
  recipe_.tokenizer = open_tokenizer(
      write("tokenizer.json",
            fmt::format(R"({{"added_tokens": [], "normalizer": {}, "pre_tokenizer": {}, "model": {}}})",
                        kind.normalizer, kind.pre_tokenizer, kind.model)));
  for (const std::string& text :
       {random_text({"a", "b", " ", " ab", "1", "\r\n", "\n", "語", "é", "e\u0301"}),
        random_text({"a", "b", "1", "語"})}) {
    const std::vector<Token> whole = recipe_.tokenizer->encode(text);
    const std::filesystem::path path = write("data", text);
    for (const int64_t piece_bytes : {512, 777, 5000}) {
      remove_tree(recipe_.cache);
      EXPECT_TRUE(std::ranges::equal(ids_of(open_plain_text({path}, recipe_, piece_bytes)), whole))
          << piece_bytes;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Text, Pieces, testing::ValuesIn(kinds()), testing::PrintToStringParamName());

}  // namespace
}  // namespace braid::data
