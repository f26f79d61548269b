#include <algorithm>

#include "fixture.h"

namespace braid::data {
namespace {

std::string said(const std::string& role, const std::string& content) {
  return R"({"role": ")" + role + R"(", "content": ")" + content + R"("})";
}

std::string preference(const std::string& others, const std::string& chosen, const std::string& rejected) {
  return "{" + others + R"("chosen": )" + chosen + R"(, "rejected": )" + rejected + "}\n";
}

std::string text_pair(const std::string& prompt, const std::string& chosen, const std::string& rejected) {
  return preference(R"("prompt": ")" + prompt + R"(", )", '"' + chosen + '"', '"' + rejected + '"');
}

class Preferences : public CorpusTest {
 protected:
  Preferences() {
    config_.format = DataFormat::jsonl;
    fake_->special_tokens = {.begin = '<', .end = '$', .prefix = {'<'}};
    recipe_.tokenizer = fake_;
    recipe_.objective = Objective::preference;
  }

  void use_template() {
    config_.chat_template =
        "{% for m in messages %}{{ m.role }}: {{ m.content }}$;{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}";
  }

  const std::string ask_ = said("user", "Q");
  const std::string good_ = said("assistant", "A");
  const std::string bad_ = said("assistant", "B");
};

TEST_F(Preferences, AllFormsOfAChatGiveTheSamePair) {
  use_template();
  const std::string start = said("system", "S") + "," + ask_;
  const std::string whole_good = "[" + start + "," + good_ + "]";
  const std::string whole_bad = "[" + start + "," + bad_ + "]";
  const Texts records = {
      preference(R"("prompt": [)" + start + "],", "[" + good_ + "]", "[" + bad_ + "]"),
      preference(R"("prompt": [)" + start + "],", good_, bad_),
      preference(R"("messages": [)" + start + "],", R"("A")", R"("B")"),
      preference(R"("prompt": [)" + start + "],", whole_good, whole_bad),
      preference("", whole_good, whole_bad),
      preference(R"("prompt": "Q", "messages": )" + whole_good + ",", whole_good, whole_bad),
      preference(R"("messages": )" + whole_good + ",", whole_good, whole_bad),
      preference(R"("system": "S",)", "[" + ask_ + "," + good_ + "]", "[" + ask_ + "," + bad_ + "]"),
      preference(R"("system": "S", "prompt": "Q",)", "[" + good_ + "]", "[" + bad_ + "]"),
      preference(R"("system": "S", "prompt": "Q",)", R"("A")", R"("B")"),
      preference(R"("system": "S", "question": "Q",)", R"("A")", R"("B")"),
      preference(R"("system": "S", "instruction": "Q", "input": "",)", R"("A")", R"("B")"),
      preference(R"("system": "S", "conversations": [{"from": "human", "value": "Q"}],)",
                 R"({"from": "gpt", "value": "A"})", R"("{'from': 'gpt', 'value': 'B'}")")};
  for (const std::string& record : records) {
    EXPECT_EQ(examples_of(open_with(record)),
              (Texts{"system: S$;user: Q$;assistant: [A$;]", "system: S$;user: Q$;assistant: [B$;]"}))
        << record;
  }
}

TEST_F(Preferences, TextsGetOneStartTokenAndOneEndToken) {
  EXPECT_EQ(examples_of(open_with(text_pair("Q", "A$", "") + text_pair("<Q", "A", "B"))),
            (Texts{"<Q[A$]", "<Q[$]", "<Q[A$]", "<Q[B$]"}));
  EXPECT_EQ(examples_of(open_with(preference("", R"("It is high")", R"("It is low")"))),
            (Texts{"<It is[ high$]", "<It is[ low$]"}));
  EXPECT_EQ(examples_of(open_with(preference(R"("instruction": "Add", "input": "1 2",)", "3", "4"))),
            (Texts{"<Add\n1 2\n[3$]", "<Add\n1 2\n[4$]"}));
}

TEST_F(Preferences, APairIsKeptCutOrDroppedAsOne) {
  recipe_.sequence = 5;
  const std::string records = text_pair("Q", "A", "B") + text_pair("Q", "A", "BBBBBB") +
                              text_pair("QQQQQ", "A", "B") + text_pair("Q", "AAAAx", "AAAAy");
  const Corpus cut = open_with(records);
  EXPECT_EQ(examples_of(cut), (Texts{"<Q[A$]", "<Q[B$]", "<Q[A$]", "<Q[BBBB]", "<Q[AAAA]", "<Q[AAAA]"}));
  EXPECT_EQ(cut.tally.records, 4);
  EXPECT_EQ(cut.tally.lengths, (std::map<int64_t, int64_t>{{4, 1}, {8, 2}, {9, 1}}));
  ASSERT_EQ(cut.notes.size(), 3);
  EXPECT_TRUE(cut.notes[0].ends_with("2 of 4 pairs were cut to fit model.sequence = 5")) << cut.notes[0];
  EXPECT_NE(cut.notes[1].find("1 of 4 pairs was left out, as no answer begins"), std::string::npos);
  EXPECT_NE(cut.notes[2].find("1 of 4 pairs was kept with the same tokens"), std::string::npos);

  config_.overlong = Overlong::drop;
  const Corpus dropped = open_with(records);
  EXPECT_EQ(examples_of(dropped), (Texts{"<Q[A$]", "<Q[B$]"}));
  EXPECT_EQ(dropped.tally.dropped, 3);
  EXPECT_TRUE(refuses(text_pair("Q", "A", "BBBBBB"), {"no pair is left", "data.overlong"}));
}

TEST_F(Preferences, DataWithoutPairsIsRefused) {
  EXPECT_TRUE(
      refuses(R"({"text": "a"})", {"data:1:", R"(no "chosen")", R"(it has "text")", "train.objective"}));
  EXPECT_TRUE(
      refuses(text_pair("Q", "A", "B") + preference("", R"("A")", "null"), {"data:2:", R"(no "rejected")"}));
  config_.fields.completion = "chosen";
  EXPECT_TRUE(refuses(text_pair("Q", "A", "B"), {"data.completion_field", "remove it"}));
  config_ = {.format = DataFormat::text};
  EXPECT_TRUE(refuses("Plain words.", {R"(the format "text")", "DPO"}));
}

TEST_F(Preferences, WhatWouldChangeAPairsMeaningIsRefused) {
  EXPECT_TRUE(refuses(preference(R"("prompt": "Q", "system": "S",)", R"("A")", R"("B")"),
                      {R"("system")", "leave out"}));
  EXPECT_TRUE(refuses(preference(R"("input": "Q",)", R"("A")", R"("B")"), {R"("input")", "leave out"}));
  EXPECT_TRUE(refuses(text_pair("Q", "A", "B") + preference(R"("prompt": "Q",)", good_, bad_),
                      {"data:2:", "pair of chats"}));
  use_template();
  EXPECT_TRUE(refuses(preference("", R"("A")", R"("B")"), {"no prompt", "data.prompt_field"}));
  EXPECT_TRUE(refuses(preference("", good_, bad_), {"no message in common"}));
  EXPECT_TRUE(refuses(preference("", "[]", bad_), {R"("chosen" has no messages)"}));
  EXPECT_TRUE(
      refuses(preference(R"("prompt": [)" + ask_ + "],", good_, ask_), {R"("rejected")", R"(role "user")"}));
  EXPECT_TRUE(
      refuses(preference(R"("prompt": "Q",)", R"({"role": "assistant", "content": "A", "weight": 0})", bad_),
              {"weight 0"}));
  config_.fields.prompt = "input";
  EXPECT_EQ(examples_of(open_with(preference(R"("input": "Q",)", R"("A")", R"("B")"))).at(1),
            "user: Q$;assistant: [B$;]");
}

TEST_F(Preferences, LengthsAndTargetCountsAreThoseOfTheExamples) {
  recipe_.objective = Objective::next_token;
  config_.pack = false;
  recipe_.vocab = 100'000;
  for (const Token first_id : {0, 70'000}) {
    fake_->first_id = first_id;
    for (const char* start : {R"({"text": ")", R"({"prompt": "QQQ", "completion": ")"}) {
      std::string records;
      for (int length = 1; length < 40; ++length) {
        records += start + repeated("a", length) + "\"}\n";
      }
      const auto examples = open_with(records).examples;
      for (int64_t index = 0; index < examples->size(); ++index) {
        const std::vector<uint8_t> mask = examples->read(index).loss_mask;
        EXPECT_EQ(examples->length(index), mask.size());
        EXPECT_EQ(examples->target_count(index), std::count(mask.begin() + 1, mask.end(), 1));
      }
    }
  }
}

}  // namespace
}  // namespace braid::data
