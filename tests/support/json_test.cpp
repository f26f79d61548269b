#include "support/json.h"

#include "helpers.h"

namespace braid {
namespace {

TEST(JsonValue, AnErrorNamesTheSubjectThePathTheValueAndTheFix) {
  const JsonValue root =
      JsonValue::parse(R"({"a": {"b": [1, "x"]}})", {.subject = "f.json", .advice = "fix it"});
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {R"(f.json: a.b[1] is "x", but it must be a number; fix it)"},
                         [&] { root["a"]["b"].at(1).number(); }));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"a.c.d is missing"}, [&] { root["a"]["c"]["d"].string(); }));
  EXPECT_STREQ(root["a"].error("it is wrong; remove it").what(),
               "f.json: a is an object, but it is wrong; remove it");
}

TEST(JsonValue, AFallbackReplacesAMissingOrNullValueButNotAWrongOne) {
  const JsonValue root = JsonValue::parse(R"({"null": null, "text": "7"})");
  EXPECT_EQ(root["absent"]["deeper"].integer_or(3), 3);
  EXPECT_EQ(root["null"].string_or("usual"), "usual");
  EXPECT_TRUE(root.has("null"));
  EXPECT_FALSE(root.has("absent"));
  EXPECT_THROW(root["text"].integer_or(3), Error);
  EXPECT_THROW(root["null"].required(), Error);
}

TEST(JsonValue, AnIntegerMustBeExactAndInRange) {
  const JsonValue root = JsonValue::parse(R"({"five": 5, "real": 5.0, "huge": 18446744073709551615})");
  EXPECT_EQ(root["five"].integer(5, 5), 5);
  EXPECT_THROW(root["five"].integer(0, 4), Error);
  EXPECT_THROW(root["five"].integer(6, 9), Error);
  EXPECT_THROW(root["real"].integer(), Error);
  EXPECT_THROW(root["huge"].integer(), Error);
}

TEST(JsonValue, TheLimitsHoldAndBracketsInStringsDoNotCount) {
  const std::string text = R"({"a": [["\"[[["]]})";
  EXPECT_TRUE(JsonValue::parse(text, {.max_depth = 3}));
  EXPECT_THROW(JsonValue::parse(text, {.max_depth = 2}), Error);
  EXPECT_THROW(JsonValue::parse(text, {.max_bytes = std::ssize(text) - 1}), Error);
  EXPECT_FALSE(JsonValue::parse_or_null(text, {.max_depth = 2}));
}

TEST(JsonValue, OnlyACompleteObjectParses) {
  for (const char* text : {"", "[]", R"({"a": )", "{\"\xff\": 1}"}) {
    EXPECT_THROW(JsonValue::parse(text), Error) << text;
    EXPECT_FALSE(JsonValue::parse_or_null(text)) << text;
  }
}

}  // namespace
}  // namespace braid
