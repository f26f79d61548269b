#include <algorithm>

#include "fixture.h"

namespace braid::data {
namespace {

std::string case_file(const std::string& name) {
  return read_bytes(BRAID_SOURCE_DIR "/tests/data/readers/cases/" + name + ".jsonl");
}

std::string chat_of(const std::string& messages) { return R"({"messages": [)" + messages + "]}"; }

const std::string question = R"({"role": "user", "content": "Q"})";
const std::string answer = R"({"role": "assistant", "content": "A"})";

class Schemas : public CorpusTest {
 protected:
  Schemas() {
    config_.format = DataFormat::jsonl;
    config_.chat_template =
        "{% if tools %}tools: {{ tools | tojson }};{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
        "{% for call in m.tool_calls %}call {{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor "
        "%}"
        "{% if add_generation_prompt %}assistant: {% endif %}";
    recipe_.tokenizer = byte_tokenizer();
    recipe_.sequence = 1000;
  }

  /// The first example, with $ for the end token.
  std::string first(const std::string& content) const {
    std::string text = examples_of(open_with(content)).at(0);
    std::ranges::replace(text, '\3', '$');
    return text;
  }
};

TEST_F(Schemas, AllFormsOfAChatGiveTheSameExample) {
  const std::string system = R"({"role": "system", "content": "S"})";
  const std::vector<std::string> records = {
      chat_of(system + "," + question + "," + answer),
      R"({"system": "S", "messages": [)" + question + "," + answer + "]}",
      R"({"prompt": [)" + system + "," + question + R"(], "completion": [)" + answer + "]}",
      R"({"system": "S", "tools": "", "conversations": [{"from": "human", "value": "Q", "weight": null}, {"from": "gpt", "value": "A"}]})",
      R"({"system": "S", "instruction": "Q", "input": "", "output": "A", "history": []})",
      R"({"System": "S", "Instruction ": "Q", "Output": "A"})",
      R"({"system": "S", "messages": "[{'role': 'user', 'content': 'Q'}, {'role': 'assistant', 'content': 'A', 'name': None}]"})"};
  for (const std::string& record : records) {
    EXPECT_EQ(first(record), "system: S$user: Q$assistant: [A$]") << record;
  }
}

TEST_F(Schemas, OnlyTheCompletionOfAPairOfMessagesIsTrained) {
  EXPECT_EQ(first(R"({"prompt": [)" + question + "," + answer + "," + question + R"(], "completion": [)" +
                  answer + "]}"),
            "user: Q$assistant: A$user: Q$assistant: [A$]");
}

TEST_F(Schemas, AnAnswerOfWeightZeroIsNotTrained) {
  EXPECT_EQ(first(case_file("weight")), "user: 3 x 3?$assistant: Six.$user: Try again.$assistant: [Nine.$]");
  config_.chat_template =
      "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content "
      "+ eos_token }}{% endgeneration %}{% endif %}{% endfor %}";
  EXPECT_EQ(first(case_file("weight")), "3 x 3?Six.$Try again.[Nine.$]");
  EXPECT_TRUE(refuses(chat_of(R"({"role": "assistant", "content": "A", "weight": 0.5})"),
                      {"data:1:", "0.5", "0 or 1"}));
}

TEST_F(Schemas, ShareGptHasItsSystemToolsAndCalls) {
  EXPECT_EQ(
      first(case_file("sharegpt")),
      R"(tools: [{"type": "function", "function": {"name": "tide", "description": "Next high tide", "parameters": )"
      R"({"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}}}];)"
      R"(system: Answer in one word.$user: When is high tide?$assistant: [call {"name": "tide", "arguments": )"
      R"({"port": "Northhaven"}}$]tool: 06:40$assistant: [Dawn.$]user: And low?$assistant: [Noon.$])");
}

TEST_F(Schemas, ArgumentsAreGivenInTheFormThatTheTemplateTakes) {
  const auto with_arguments = [&](const std::string& arguments) {
    return first(chat_of(
        question + R"(, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": )" +
        arguments + "}}]}"));
  };
  EXPECT_EQ(with_arguments(R"("{\"a\":1}")"), with_arguments(R"({"a": 1})"));
  config_.chat_template =
      "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + "
      "c.function.arguments }}{% endfor %}{{ eos_token }}{% endfor %}";
  EXPECT_EQ(with_arguments(R"({"a": 1})"), R"(Q$[f{"a": 1}$])");
}

TEST_F(Schemas, ACallThatTheTemplateLeavesOutIsNotTrainedAsAnEmptyAnswer) {
  config_.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}";
  EXPECT_EQ(first(case_file("tool_call")), "When is high tide?$$06:40$[At 06:40.$]");
  const Texts warnings = open("data").warnings;
  ASSERT_EQ(warnings.size(), 2);
  EXPECT_NE(warnings[0].find("tool calls of 2 of 4 answers, which are not trained"), std::string::npos);
  EXPECT_NE(warnings[1].find("the tools, or a message that is not an answer, in 2 of 2 chats"),
            std::string::npos);
}

TEST_F(Schemas, PartsOfTextAreJoinedAndAnyOtherIsRefused) {
  EXPECT_EQ(first(case_file("content_parts")), "user: Name a knot.$assistant: [The bowline.$]");
  EXPECT_TRUE(refuses(chat_of(R"({"role": "user", "content": [{"type": "image_url", "image_url": {}}]})"),
                      {"data:1:", "message 1", "image_url"}));
  EXPECT_TRUE(refuses(R"({"images": ["a.png"], "messages": [)" + answer + "]}", {R"("images")"}));
}

TEST_F(Schemas, AlpacaKeepsItsInputAndHistory) {
  const std::string expected = "user: Add these.\n4, 1, 6$assistant: [11$]";
  EXPECT_EQ(first(case_file("alpaca")), expected);
  EXPECT_EQ(first(R"({"instruction": "Add these.", "context": "4, 1, 6", "response": 11})"), expected);
  EXPECT_EQ(first(R"({"instruction": "c", "output": "d", "history": [["a", "b"]]})"),
            "user: a$assistant: [b$]user: c$assistant: [d$]");
  config_.fields = {.prompt = "instruction", .completion = "output"};
  EXPECT_EQ(first(case_file("alpaca")), expected);
  config_.chat_template.reset();
  EXPECT_EQ(first(case_file("alpaca")), "Add these.\n4, 1, 6[11$]");
  config_.fields = {};
  EXPECT_EQ(first(case_file("alpaca")), "Add these.\n4, 1, 6\n[11$]");
}

TEST_F(Schemas, PreferencesAreRefusedUnlessTheChosenAreNamed) {
  EXPECT_TRUE(refuses(case_file("preference"), {"data:1:", "preference data"}));
  EXPECT_TRUE(refuses(R"({"chosen": "a", "rejected": "b"})", {"data:1:", "preference data"}));
  config_.fields = {.messages = "conversations", .role = "from", .content = "value"};
  EXPECT_TRUE(refuses(case_file("preference"), {"preference data"}));
  config_.fields = {.prompt = "conversations", .completion = "chosen"};
  EXPECT_EQ(first(case_file("preference")), "user: Hello$assistant: Hello.$user: 3 x 3?$assistant: [Nine.$]");
  config_ = {.format = DataFormat::jsonl};
  EXPECT_TRUE(refuses(case_file("rejected_label"), {"data:1:", R"("label": false)", "preference data"}));
  EXPECT_TRUE(refuses(R"({"prompt": "a", "completion": "b", "label": 0.0})", {"preference data"}));
  EXPECT_NE(open_with(R"({"text": "A review.", "label": 0})").tokens, nullptr);
}

TEST_F(Schemas, ARoleIsRefusedUnlessTheTemplateKnowsIt) {
  EXPECT_TRUE(refuses("\n" + case_file("misspelt_role"),
                      {"data:2:", "message 4", R"("assistent")", R"(mean "assistant")"}));
  const std::string record = chat_of(R"({"role": "ipython", "content": "R"}, )" + answer);
  EXPECT_TRUE(refuses(record, {"ipython"}));
  config_.chat_template = "{# 'ipython' #}" + config_.chat_template.value_or("");
  EXPECT_EQ(first(record), "ipython: R$assistant: [A$]");
}

TEST_F(Schemas, AFieldIsUsedOrListedOnceOrRefused) {
  const std::string record =
      R"({"id": 1, "url": null, "messages": [{"role": "assistant", "content": "A", "mood": "x"}]})";
  write("data", record + "\n" + record + "\n" + R"({"source": "s", "messages": [)" + answer + "]}");
  for (int time = 0; time < 2; ++time) {
    EXPECT_EQ(
        open("data").notes,
        Texts{(folder_ / R"(data: these fields are unused: "id", "messages.mood", "source")").string()});
  }
  EXPECT_TRUE(refuses(R"({"history": [["a", "b"]], "messages": [)" + answer + "]}", {R"("history")"}));
  config_.chat_template.reset();
  const std::string pair = R"({"prompt": "a", "completion": "b")";
  EXPECT_TRUE(refuses(pair + "}\n" + pair + R"(, "tools": [{}]})", {"data:2:", R"("tools")"}));
  EXPECT_TRUE(refuses(pair + "}\n" + chat_of(answer), {"data:2:", "is a chat", "first is a pair"}));
}

TEST_F(Schemas, HalfOfAChatIsNotTrainedWithoutTheOther) {
  const std::string record =
      R"({"prompt": [)" + question + R"(], "chosen": [)" + answer + R"(], "rejected": [)" + answer + "]}";
  EXPECT_TRUE(refuses(record, {R"(data.prompt_field = "prompt" and data.completion_field = "chosen")"}));
  EXPECT_TRUE(refuses(R"({"completion": "A", "messages": [)" + question + "]}",
                      {R"("completion", which its messages)"}));
  config_.fields = {.messages = "chosen"};
  EXPECT_TRUE(refuses(record, {R"("prompt", which its messages)"}));
  config_.fields = {.completion = "chosen"};
  EXPECT_EQ(first(R"({"prompt": [)" + question + R"(], "chosen": [)" + question + "," + answer + "]}"),
            "user: Q$assistant: [A$]");
}

TEST_F(Schemas, PromptCompletionPairsAreChatsOnlyIfTheJobNamesATemplate) {
  const std::string record = R"({"prompt": "Q", "completion": "A", "system": "S", "context": "C"})";
  EXPECT_EQ(first(record), "system: S$user: Q\nC$assistant: [A$]");
  config_.chat_template.reset();
  EXPECT_TRUE(refuses(record, {R"("system", which the pair would leave out)", "data.chat_template"}));
  EXPECT_EQ(first(R"({"prompt": "S: Q", "completion": "A", "system": "S", "input": null})"), "S: Q[A$]");
}

TEST_F(Schemas, NoDataOfAToolIsLost) {
  EXPECT_EQ(
      first(chat_of(
          R"({"role": "assistant", "tool_calls": [{"name": "f", "parameters": {"n": 12345678901234567890123}}]}, )"
          R"({"role": "tool", "content": [{"id": 1, "text": "t"}]})")),
      R"(assistant: [call {"name": "f", "arguments": {"n": 12345678901234567890123}}$]tool: [{"id": 1, "text": "t"}]$)");
}

TEST_F(Schemas, MessagesThatATemplateJoinsMustHaveOneWeight) {
  config_.chat_template =
      "{% generation %}{{ messages | map(attribute='content') | join(' ') + eos_token }}{% endgeneration %}";
  EXPECT_EQ(first(chat_of(answer + "," + answer)), "[A A$]");
  EXPECT_TRUE(refuses(chat_of(answer + R"(, {"role": "assistant", "content": "B", "weight": 0})"),
                      {"data:1:", "only some"}));
}

TEST_F(Schemas, AChatThatIsTooLongForAQuadraticTemplateKeepsItsStart) {
  config_.chat_template = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}" +
                          config_.chat_template.value_or("");
  recipe_.sequence = 41;
  EXPECT_EQ(first(chat_of(repeated(question + "," + answer + ",", 1000) + question)),
            "user: Q$assistant: [A$]user: Q$assistant: [A$]");
}

TEST_F(Schemas, TheDateIsTheRecipes) {
  config_.chat_template = "{{ strftime_now('%d %B %Y %H') }}{{ messages[0].content }}";
  write("data", chat_of(answer));
  for (const auto& [date, text] :
       {std::pair("2024-02-29", "29 February 2024 00"), {"2031-12-01", "01 December 2031 00"}}) {
    recipe_.date = date;
    EXPECT_EQ(examples_of(open("data")), Texts{text + std::string("[A\3]")});
  }
}

TEST_F(Schemas, TheWorkOnAChatGrowsNoFasterThanItsTurns) {
  recipe_.tokenizer = fake_;
  config_.chat_template = "chatml";
  const auto bytes_encoded = [&](int exchanges, int64_t sequence) {
    std::atomic<size_t> bytes = 0;
    fake_->on_encode = [&](std::string_view text) { bytes += text.size(); };
    recipe_.sequence = sequence;
    open_with(chat_of(repeated(question + "," + answer + ",", exchanges) + question));
    return static_cast<double>(bytes);
  };
  EXPECT_LT(bytes_encoded(1000, 1'000'000), 10.1 * bytes_encoded(100, 1'000'000));
  EXPECT_LT(bytes_encoded(1000, 512), bytes_encoded(1000, 2'000'000) / 5);
}

}  // namespace
}  // namespace braid::data
