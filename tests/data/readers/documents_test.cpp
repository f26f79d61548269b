#include <algorithm>

#include <ranges>

#include "fixture.h"

namespace braid::data {
namespace {

class DocumentStarts : public CorpusTest {
 protected:
  DocumentStarts() { recipe_.finds_documents = true; }

  /// The text, with | before each document. Every range of it must agree.
  std::string marked(const std::string& name) const {
    const Corpus corpus = open(name);
    const int64_t size = corpus.tokens->size();
    const Ids all = corpus.tokens->document_starts(0, size);
    for (int64_t begin = 0; begin < size; ++begin) {
      for (int64_t end = begin; end <= size; ++end) {
        EXPECT_EQ(corpus.tokens->document_starts(begin, end),
                  Ids(std::ranges::lower_bound(all, begin), std::ranges::lower_bound(all, end)));
      }
    }
    std::string text = text_of(corpus);
    for (const int64_t start : std::views::reverse(all)) {
      text.insert(start, "|");
    }
    return text;
  }

  /// Of "aabccc", whose sequences are its runs and an empty one.
  void write_megatron(const std::string& name, std::initializer_list<int64_t> documents) const {
    write(name + ".bin", "aabccc");
    write(name + ".idx", std::string("MMIDIDX\0\0", 9) + bytes_of<int64_t>({1}) + '\1' +
                             bytes_of<int64_t>({4, std::ssize(documents)}) + bytes_of<int32_t>({2, 1, 0, 3}) +
                             bytes_of<int64_t>({0, 2, 3, 3}) + bytes_of(documents));
  }
};

TEST_F(DocumentStarts, ARecordIsOneDocumentWhateverItHolds) {
  config_.format = DataFormat::json;
  recipe_.tokenizer = fake_;
  write("a", R"([{"text": "a$b"}, {"text": ""}, {"text": "c"}])");
  EXPECT_EQ(marked("a"), "|<a$b$|<$|<c$");
  recipe_.finds_documents = false;
  EXPECT_EQ(marked("a"), "|<a$b$<$<c$");
}

TEST_F(DocumentStarts, TextIsDividedByFilesAndEndTokens) {
  config_.format = DataFormat::text;
  write("a1", "a$b");
  write("a2", "c$$d$");
  EXPECT_EQ(marked("a?"), "|a$b|c$$d$");
  recipe_.end_token = '$';
  EXPECT_EQ(marked("a?"), "|a$|b|c$|$|d$");
  recipe_.tokenizer = fake_;
  EXPECT_EQ(marked("a?"), "|a$|b$|c$|$|d$");
}

TEST_F(DocumentStarts, TokenFilesAreDividedByTheEndTokenAlone) {
  config_ = {.format = DataFormat::tokens, .dtype = "uint8"};
  write("a1", "a$b");
  write("a2", "c$");
  write("a3", "d");
  EXPECT_TRUE(fails({"where documents end", "data.end_token"}, [&] { open("a?"); }));
  recipe_.tokenizer = fake_;
  EXPECT_EQ(marked("a?"), "|a$|bc$|d");
}

TEST_F(DocumentStarts, MegatronsIndexListsThem) {
  config_.format = DataFormat::megatron;
  write_megatron("a1", {0, 2, 3, 4});
  write_megatron("a2", {0, 1, 4});
  EXPECT_EQ(marked("a?"), "|aab|ccc|aa|bccc");
  for (const int64_t wrong : {-1, 1, 5}) {
    write_megatron("b", {0, 2, wrong, 4});
    EXPECT_TRUE(fails({"b.idx is damaged"}, [&] { open("b").tokens->document_starts(0, 6); }));
  }
}

}  // namespace
}  // namespace braid::data
