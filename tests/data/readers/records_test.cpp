#include <random>

#include "fixture.h"

namespace braid::data {
namespace {

std::string document(const std::string& text) { return R"({"text": ")" + text + "\"}\n"; }

std::string pair(const std::string& prompt, const std::string& completion) {
  return R"({"prompt": ")" + prompt + R"(", "completion": ")" + completion + "\"}\n";
}

const std::string chat =
    R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]})";

class Jsonl : public CorpusTest {
 protected:
  Jsonl() {
    config_.format = DataFormat::jsonl;
    recipe_.tokenizer = fake_;
  }
};

TEST_F(Jsonl, PackedDocumentsHaveThePrefixOnlyForNextTokens) {
  EXPECT_EQ(text_of(open_with(document("ab") + document("c"))), "<ab$<c$");
  recipe_.objective = Objective::masked_tokens;
  EXPECT_EQ(text_of(open("data")), "ab$c$");
  recipe_.objective = Objective::source_to_target;
  recipe_.end_token = '#';
  EXPECT_EQ(text_of(open("data")), "ab#c#");
}

TEST_F(Jsonl, WithoutATokenizerBytesAreTokens) {
  recipe_.tokenizer = nullptr;
  EXPECT_EQ(text_of(open_with(document(R"(\u00e9\n)"))), "é\n\3");
}

TEST_F(Jsonl, TheFormOfLinesDoesNotMatter) {
  EXPECT_EQ(
      text_of(open_with("\xEF\xBB\xBF\r\n{\"text\": \"a\", \"n\": [1, {}]}\r\n \t\n\n{\"text\": \"b\"}")),
      "<a$<b$");
}

TEST_F(Jsonl, RecordsKeepTheirOrderAndLinesAcrossBlocksAndFiles) {
  config_.pack = false;
  recipe_.sequence = 1'000'000;
  std::string content;
  Texts expected;
  for (int index = 0; index < 3000; ++index) {
    const std::string text = std::to_string(index) + std::string(index == 1500 ? 600'000 : 200, 'x');
    content += document(text);
    expected.push_back("[<" + text + "$]");
  }
  write("a.jsonl", content);
  write("b.jsonl", document("last"));
  expected.emplace_back("[<last$]");
  EXPECT_TRUE(examples_of(open("*.jsonl")) == expected);
  EXPECT_TRUE(refuses(content + "oops\n" + content + "again\n", {"data:3001:1:"}));
}

TEST_F(Jsonl, EachObjectiveHasItsFormOfExample) {
  config_.pack = false;
  write("pairs", pair("ab", "cd"));
  write("documents", document("ab"));
  EXPECT_EQ(examples_of(open("pairs")), Texts{"<ab[cd$]"});
  EXPECT_EQ(examples_of(open("documents")), Texts{"[<ab$]"});
  recipe_.objective = Objective::masked_tokens;
  EXPECT_EQ(examples_of(open("documents")), Texts{"<[ab]>"});
  EXPECT_TRUE(fails({"are pairs", "masked"}, [&] { open("pairs"); }));
  recipe_.objective = Objective::source_to_target;
  EXPECT_EQ(examples_of(open("pairs")), Texts{"<ab>[cd$]"});
  EXPECT_TRUE(fails({"data.pack is false"}, [&] { open("documents"); }));
  EXPECT_TRUE(refuses(chat, {"are chats", "encoder-decoder"}));
}

TEST_F(Jsonl, LongExamplesAreCutOrDroppedAndCounted) {
  recipe_.sequence = 4;
  write("data", pair("a", "bc") + pair("ab", "cdef") + pair("abcd", "e"));
  for (int time = 0; time < 2; ++time) {
    const Corpus corpus = open("data");
    EXPECT_EQ(examples_of(corpus), (Texts{"<a[bc$]", "<ab[cd]"}));
    const std::string name = folder_ / "data";
    EXPECT_EQ(
        corpus.notes,
        (Texts{name + ": 1 of 3 examples was cut to fit model.sequence = 4",
               name + ": 1 of 3 examples was left out, as no answer begins within model.sequence = 4"}));
  }
  config_.overlong = Overlong::drop;
  EXPECT_EQ(examples_of(open("data")), Texts{"<a[bc$]"});
  EXPECT_NE(open("data").notes.at(0).find("2 of 3 examples were dropped"), std::string::npos);
  recipe_.sequence = 2;
  EXPECT_TRUE(fails({"no example is left", "3 of 3", "data.overlong"}, [&] { open("data"); }));
}

TEST_F(Jsonl, ACutKeepsTheSuffix) {
  config_.pack = false;
  recipe_.sequence = 4;
  recipe_.target_sequence = 3;
  recipe_.objective = Objective::source_to_target;
  EXPECT_EQ(examples_of(open_with(pair("abc", "d") + pair("a", "bcde"))), (Texts{"<ab>[d$]", "<a>[bcd]"}));
  recipe_.objective = Objective::masked_tokens;
  EXPECT_EQ(examples_of(open_with(document("abc") + document(""))), Texts{"<[ab]>"});
  recipe_.sequence = 2;
  EXPECT_TRUE(fails({"model.sequence is 2"}, [&] { open("data"); }));
}

TEST_F(Jsonl, TheKindComesFromTheJobOrElseFromTheFirstRecord) {
  EXPECT_EQ(examples_of(open_with(R"({"text": "t", "prompt": "p", "completion": "c"})")), Texts{"<p[c$]"});
  config_.fields.text = "prompt";
  EXPECT_EQ(text_of(open("data")), "<p$");
  config_.fields.text = "text";
  EXPECT_EQ(text_of(open("data")), "<t$");
  config_.fields.role = "from";
  EXPECT_TRUE(fails({"data.text_field and data.role_field"}, [&] { open("data"); }));
  config_.fields = {};
  EXPECT_TRUE(refuses(R"({"q": 1, "a": 2})", {"data:1:", R"(it has "q", "a")", "data.prompt_field"}));
}

TEST_F(Jsonl, ChatsAreWhatTheTemplateMakesOfThem) {
  recipe_.tokenizer = byte_tokenizer();
  EXPECT_TRUE(refuses(chat, {R"(data.chat_template = "chatml")"}));
  config_.chat_template = "chatml";
  // Bytes have no special token for <|im_end|>, so the answer also gets an ETX.
  const Corpus corpus = open_with(chat + "\n" + R"({"messages": [{"role": "user", "content": "Alone"}]})");
  EXPECT_EQ(examples_of(corpus),
            Texts{"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello<|im_end|>\3]\n"});
  EXPECT_NE(corpus.notes.at(0).find("no message whose role"), std::string::npos);

  config_.fields = {.messages = "turns", .role = "from", .content = "value"};
  const std::string share_gpt =
      R"({"turns": [{"from": "human", "value": "Hi"}, {"from": " GPT", "value": "Hello"}]})";
  EXPECT_EQ(examples_of(open_with(share_gpt)), examples_of(corpus));
  config_.chat_template = "{{ raise_exception('not so') }}";
  EXPECT_TRUE(fails({"data:1:", "not so"}, [&] { open("data"); }));
  EXPECT_TRUE(refuses(R"({"turns": [{"from": "gpt", "value": null}]})", {R"("value" of message 1 is null)"}));
}

TEST_F(Jsonl, ABadLineIsNamedByItsPlace) {
  const std::string good = document("a") + "\n";
  EXPECT_TRUE(refuses(good + R"({"text": "é" "b"})", {"data:3:", "not valid JSON", "correct or remove"}));
  EXPECT_TRUE(refuses(good + R"({"é": x})", {"data:3:7:"}));
  EXPECT_TRUE(refuses(good + R"({"text": "a)", {"data:3:12:", "cut short"}));
  EXPECT_TRUE(refuses(good + R"({"text": NaN})", {"data:3:10:", "NaN"}));
  EXPECT_TRUE(refuses(good + "{\"text\": \"\xE9\"}", {"data:3:11:", "0xE9", "UTF-8"}));
  EXPECT_TRUE(refuses(good + R"({"text": "\ud800"})", {"data:3:", "surrogate"}));
  EXPECT_TRUE(refuses(good + R"({"text": "a"})" + '\0' + "b", {"data:3:14:", "NUL"}));
  EXPECT_TRUE(refuses(good + R"({"text": 1e999})", {"data:3:", "too large"}));
  EXPECT_TRUE(refuses(good + R"({"text": 5})", {"data:3:", "is a number, but must be a string"}));
  EXPECT_TRUE(refuses(good + R"({"body": "a"})", {"data:3:", R"(no field "text" (it has "body"))"}));
  EXPECT_TRUE(refuses(good + R"("a")", {"data:3:", "is a string"}));
  EXPECT_TRUE(refuses(good + repeated("[", 100'000) + repeated("]", 100'000),
                      {"data:3:", "nests more than 64 deep"}));
  EXPECT_TRUE(refuses(good + R"({"text": "a", "text": "b"})", {"data:3:", R"(the key "text" twice)"}));
  EXPECT_TRUE(refuses(good + document(std::string(33 << 20, 'x')), {"data:3:", "limit of 32"}));
  EXPECT_TRUE(refuses(R"({"text": {"0": "a", "1": "b"}})", {"data:1:", R"(orient="records")"}));
  EXPECT_TRUE(refuses("\n\n", {"no records"}));
}

TEST_F(Jsonl, ArraysAndIndentedObjectsHaveTheSameRecords) {
  const std::string a = R"({"text": "a]},\"\\", "n": [1, {}]})";
  const std::string expected = text_of(open_with(a + "\n" + document("b")));
  for (const std::string& content :
       {"[" + a + "," + document("b") + "]", "\r\n[\r\n" + a + ",\r\n" + document("b") + "]\r\n",
        "[" + a + "]\n\xEF\xBB\xBF[]\n[" + document("b") + "]", "{\n" + a.substr(1) + "{\n\"text\": \"b\"\n}",
        a + "\r" + document("b")}) {
    EXPECT_EQ(text_of(open_with(content)), expected) << content;
  }
  EXPECT_TRUE(refuses("[" + a + ",\n" + document("b"), {"data:3:1:", "never closed"}));
  EXPECT_TRUE(refuses("[" + a + "\n " + a + "]", {"data:2:2:", "a comma"}));
  EXPECT_TRUE(refuses("[" + a + ",\n" + R"({"text": "b)", {"data:2:12:", "cut short"}));
  EXPECT_TRUE(refuses("[" + a + ",\n 5]", {"data:2:2:", "is a number"}));
}

TEST_F(Jsonl, RandomRecordsOfAnArraySurviveEveryBlockBoundary) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const Texts pieces = {"\\\"", "\\\\", "{", "}", "[", "]", ",", "é", " ", std::string(5000, 'x')};
  std::string lines;
  std::string array = "[";
  for (int record = 0; record < 400; ++record) {
    std::string text;
    for (auto count = random() % 12; count > 0; --count) {
      text += pieces[random() % pieces.size()];
    }
    lines += document(text);
    array += (record > 0 ? "," : "") + document(text) + std::string(random() % 3, ' ');
  }
  const std::string expected = text_of(open_with(lines));
  EXPECT_GT(expected.size(), 1'000'000);
  EXPECT_TRUE(text_of(open_with(array + "]")) == expected);
}

TEST_F(Jsonl, ATextThatHasItsStartOrEndTokenGetsNoSecond) {
  EXPECT_EQ(text_of(open_with(document("a$") + document("<b") + document("c"))), "<a$<b$<c$");
  EXPECT_EQ(examples_of(open_with(pair("<a", "b$"))), Texts{"<a[b$]"});
  config_.format = DataFormat::text;
  write("1.txt", "a$");
  write("2.txt", "b");
  write("3.txt", "c");
  EXPECT_EQ(text_of(open("*.txt")), "a$b$c");
}

TEST_F(Jsonl, TheEndTokenAndTheIdsMustFitTheModel) {
  EXPECT_EQ(text_of(open_with(document("z"))), "<z$");
  recipe_.vocab = 'z';
  EXPECT_TRUE(fails({"token 122", "model.vocab is 122"}, [&] { open("data"); }));
  fake_->special_tokens.end.reset();
  EXPECT_TRUE(fails({"no end token", "data.end_token"}, [&] { open("data"); }));
  recipe_.end_token = 500;
  EXPECT_TRUE(fails({"data.end_token is 500"}, [&] { open("data"); }));
}

}  // namespace
}  // namespace braid::data
