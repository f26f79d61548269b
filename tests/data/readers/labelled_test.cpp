// Records for sequence classification.
#include <fmt/format.h>

#include "fixture.h"

namespace braid {
namespace {

class LabelledRecords : public CorpusTest {
 protected:
  LabelledRecords() {
    config_.format = data::DataFormat::jsonl;
    fake_->special_tokens.pair = data::TextFrame{.prefix = {'<'}, .separator = {'|'}, .suffix = {'>'}};
    recipe_.objective = data::Objective::classification;
    recipe_.tokenizer = fake_;
    recipe_.classes = 3;
    recipe_.class_names = {"NO", "Maybe", "yes"};
  }

  // Each as its text and its label.
  static Texts labelled(const data::Corpus& corpus) {
    Texts texts = examples_of(corpus);
    for (int64_t index = 0; index < std::ssize(texts); ++index) {
      texts[index] += std::to_string(corpus.examples->label(index));
    }
    return texts;
  }

  Texts read(std::string_view content) const { return labelled(open_with(content)); }

  static std::string with_label(std::string_view label) {
    return fmt::format("{{\"text\": \"a\", \"label\": {}}}\n", label);
  }

  int64_t class_of(std::string_view label) const { return open_with(with_label(label)).examples->label(0); }
};

TEST_F(LabelledRecords, TextsAndPairsAreFoundByTheirUsualNames) {
  const data::Corpus corpus = open_with(R"({"idx": 7, "Sentence": "ab", "label": 2}
{"text": "", "labels": 0})");
  EXPECT_EQ(labelled(corpus), (Texts{"<ab>2", "<>0"}));
  EXPECT_EQ(corpus.schema, R"(texts in "sentence", with labels in "label")");
  EXPECT_EQ(corpus.tally.labels, (std::map<int64_t, int64_t>{{0, 1}, {2, 1}}));
  EXPECT_TRUE(corpus.notes.front().ends_with("1 of 2 examples was kept with no text"));
  EXPECT_TRUE(corpus.notes.back().ends_with(R"(unused: "idx")"));
  EXPECT_EQ(read(R"({"hypothesis": "b", "premise": "a", "label": 1})"), Texts{"<a|b>1"});
  EXPECT_EQ(read(R"({"sentence1": "c", "sentence2": "d", "label": 1})"), Texts{"<c|d>1"});
  EXPECT_EQ(read(R"({"question": "e", "sentence": "f", "label": 1})"), Texts{"<e|f>1"});
}

TEST_F(LabelledRecords, TheJobCanNameTheFields) {
  const std::string record =
      R"({"premise": "a", "hypothesis": "b", "title": "c", "label": 0, "gold": "yes"})";
  write("data", record);
  config_.fields = {.text = "title"};
  EXPECT_EQ(labelled(open("data")), Texts{"<c>0"});
  config_.fields.text_pair = "premise";
  EXPECT_EQ(labelled(open("data")), Texts{"<c|a>0"});
  config_.fields.label = "gold";
  EXPECT_EQ(labelled(open("data")), Texts{"<c|a>2"});
}

TEST_F(LabelledRecords, ALabelIsAnIndexOrAName) {
  for (const char* label : {"1", "1.0", R"("1")", R"(" 1.0 ")", R"("Maybe")", R"("maybe")"}) {
    EXPECT_EQ(class_of(label), 1) << label;
  }
  recipe_.class_names = {"a", "A", "b"};
  EXPECT_EQ(class_of(R"("A")"), 1);
  recipe_.class_names = {"a", "a", "b"};
  EXPECT_TRUE(refuses(with_label(R"("a")"), {"classes 0 and 1"}));
}

TEST_F(LabelledRecords, BooleansAreTwoClassesUnlessTheyAreNames) {
  EXPECT_TRUE(refuses(with_label("true"), {"True", "0 to 2"}));
  recipe_.classes = 2;
  recipe_.class_names = {};
  EXPECT_EQ(class_of("true"), 1);
  EXPECT_EQ(class_of(R"("FALSE")"), 0);
  recipe_.class_names = {"true", "false"};
  EXPECT_EQ(class_of("true"), 0);
}

TEST_F(LabelledRecords, NamesThatAreNumbersAreNeverTakenForIndices) {
  recipe_.class_names = {"1", "2", "3"};
  EXPECT_EQ(class_of("1"), 0);
  EXPECT_EQ(class_of("3.0"), 2);
  EXPECT_TRUE(refuses(with_label("0"), {R"(classes are named "1", "2", "3")"}));
}

TEST_F(LabelledRecords, ABadLabelIsRefusedWithItsPlaceAndCause) {
  for (const auto& [label, cause] :
       {std::pair("3", R"(is 3, but the model's classes are 0 to 2, named "NO")"),
        {"-1", "GLUE's test sets"},
        {"1.5", "a real number"},
        {"1e300", "0 to 2"},
        {R"("perhaps")", R"("label" is "perhaps")"},
        {R"("nan")", R"("label" is "nan")"},
        {"[0, 1]", "exactly one class"},
        {"null", "needs a label"},
        {R"(" ")", "needs a label"}}) {
    EXPECT_TRUE(refuses(with_label("0") + with_label(label), {"data:2", cause}));
  }
}

TEST_F(LabelledRecords, RecordsOfAnotherFormAreRefused) {
  EXPECT_TRUE(refuses(R"({"text": "a"})", {"data:1", "data.label_field"}));
  EXPECT_TRUE(refuses(R"({"review": "a", "label": 0})", {R"("review")", "data.text_field"}));
  EXPECT_TRUE(refuses(R"({"question": null, "sentence": "a", "label": 0})", {R"("question")", "null"}));
  EXPECT_TRUE(
      refuses(with_label("0") + R"({"text": "a", "text_pair": "b", "label": 0})", {"data:2", "two texts"}));
  fake_->special_tokens.pair.reset();
  EXPECT_TRUE(refuses(R"({"text": "a", "text_pair": "b", "label": 0})", {"no template"}));
  config_.format = data::DataFormat::text;
  EXPECT_TRUE(refuses("a", {"a text and a label"}));
}

TEST_F(LabelledRecords, ATablesHeaderIsFoundBelowItsTitle) {
  config_.format = data::DataFormat::csv;
  EXPECT_EQ(read("Reviews\nlabel;sentence\n2;a, b\nno;c\n"), (Texts{"<a, b>2", "<c>0"}));
  EXPECT_TRUE(refuses("sentence,label\na,0\nb,-1\n", {"data:3", "-1"}));
  EXPECT_TRUE(refuses("1,a\n0,b\n", {"row of names", "data.label_field"}));
}

TEST_F(LabelledRecords, TheLongerTextIsCutFirstWithinTheFrame) {
  recipe_.sequence = 8;
  const std::string records = R"({"text1": "abcdefg", "text2": "h", "label": 0}
                                 {"text1": "abcd", "text2": "efgh", "label": 1}
                                 {"text1": "ab", "text2": "cde", "label": 2})";
  const data::Corpus corpus = open_with(records);
  EXPECT_EQ(labelled(corpus), (Texts{"<abcd|h>0", "<ab|efg>1", "<ab|cde>2"}));
  EXPECT_TRUE(corpus.notes.at(0).ends_with("2 of 3 examples were cut to fit model.sequence = 8"));
  config_.overlong = data::Overlong::drop;
  EXPECT_EQ(labelled(open("data")), Texts{"<ab|cde>2"});
  recipe_.sequence = 5;
  EXPECT_TRUE(refuses(records, {"no example is left", "3 of 3 examples were dropped"}));
  recipe_.sequence = 4;
  EXPECT_TRUE(refuses(records, {"at least 5"}));
}

TEST_F(LabelledRecords, TheCacheServesOnlyTheSameClasses) {
  write("data", with_label(R"("yes")"));
  open("data");
  fake_->calls = 0;
  EXPECT_EQ(labelled(open("data")), Texts{"<a>2"});
  EXPECT_EQ(fake_->calls, 0);
  recipe_.class_names = {"yes", "no", "maybe"};
  EXPECT_EQ(labelled(open("data")), Texts{"<a>0"});
}

}  // namespace
}  // namespace braid
