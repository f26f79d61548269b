#include "data/readers/records/preferences.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/readers/records/messages.h"
#include "data/readers/records/side_fields.h"
#include "data/tokenizers/characters/utf8.h"
#include "support/text.h"

namespace braid::data {
namespace {

using Messages = std::vector<ChatMessage>;

// A message or a list of them. A table holds either as text.
bool is_conversational(const RecordValue& value) {
  if (!value.is_string()) {
    return value.is_list() || value.is_dict();
  }
  std::string_view text = value.as_string();
  text.remove_prefix(text.starts_with('[') ? 1 : 0);
  return std::ranges::any_of(std::array{"role", "content", "from", "value"}, [&](const char* key) {
    return text.starts_with(fmt::format("{{\"{}\":", key)) || text.starts_with(fmt::format("{{'{}':", key));
  });
}

// A `prompt` is the model's exact input. These are what a user asks.
bool is_instruction(std::string_view field) { return field == "instruction" || field == "question"; }

bool is_answer(const Messages& messages) { return messages.front().role == "assistant"; }

size_t shared_messages(const Messages& a, const Messages& b) {
  const auto is_same = [](const ChatMessage& x, const ChatMessage& y) {
    return x.role == y.role && x.content == y.content &&
           RecordValue::dict(x.fields) == RecordValue::dict(y.fields);
  };
  return std::ranges::mismatch(a, b, is_same).in1 - a.begin();
}

// As TRL finds it: each side keeps at least one character, and the space before the first that differs.
size_t implicit_prompt_bytes(const std::string& chosen, const std::string& rejected) {
  const size_t shared = text::shared_start(chosen, rejected);
  if (shared == 0) {
    return 0;
  }
  if (shared == std::min(chosen.size(), rejected.size())) {
    return text::character_start(chosen, shared - 1);
  }
  const size_t bytes = text::character_start(chosen, shared);
  return bytes > 0 && chosen[bytes - 1] == ' ' ? bytes - 1 : bytes;
}

void mark_prompt(Messages& messages, size_t prompt_size, const char* side) {
  if (prompt_size == 0 || messages[prompt_size].role != "assistant") {
    throw bad_input(
        R"("chosen" and "rejected" must be the assistant's answers to one prompt, but {}; correct the record, or set data.prompt_field)",
        prompt_size == 0 ? "they start with no message in common"
                         : fmt::format(R"(after what they share, "{}" goes on with the role {})", side,
                                       text::excerpt(messages[prompt_size].role)));
  }
  for (size_t index = 0; index < messages.size(); ++index) {
    if (index >= prompt_size && !messages[index].is_trained && messages[index].role == "assistant") {
      throw bad_input(
          R"(an answer in "{}" has the weight 0, but DPO compares whole completions; remove that field)",
          side);
    }
    messages[index].is_trained = index >= prompt_size;
  }
}

}  // namespace

PreferenceConverter::PreferenceConverter(const RecordValue& first, FieldNames names,
                                         InstructionForm instructions)
    : names_(std::move(names)), instructions_(instructions) {
  if (names_.text || names_.completion) {
    throw bad_input(
        R"(data.{}_field is set, but DPO reads its answers from "chosen" and "rejected"; remove it)",
        names_.text ? "text" : "completion");
  }
  if (names_.prompt && names_.messages) {
    throw bad_input(
        "data.prompt_field and data.messages_field are both set, but a pair has one prompt; remove one");
  }
  first_ = schema_of(Fields(first, "the record"));
}

PreferenceConverter::Schema PreferenceConverter::schema_of(const Fields& fields) const {
  for (const char* name : {"chosen", "rejected"}) {
    if (fields.peek(name).is_given()) {
      continue;
    }
    throw bad_input(
        R"(the record has no "{}" (it has {}), but DPO learns from pairs of "chosen" and "rejected" answers; give such records, or remove train.objective)",
        name, fields.names());
  }
  Schema schema{.prompt = names_.prompt ? names_.prompt : names_.messages};
  if (!schema.prompt) {
    schema.prompt =
        fields.first_of({"prompt", "conversations", "conversation", "messages", "instruction", "question"});
  }
  const std::string prompt = schema.prompt.value_or("");
  const bool has_messages = is_conversational(fields.peek("chosen")) ||
                            is_conversational(fields.peek("rejected")) ||
                            (schema.prompt && is_conversational(fields.peek(prompt)));
  if (has_messages || instructions_ == InstructionForm::chat_even_of_pairs ||
      (instructions_ == InstructionForm::chat && is_instruction(prompt))) {
    schema.kind = RecordKind::chat;
  }
  if (schema.kind == RecordKind::chat && !has_messages && !schema.prompt) {
    throw bad_input(
        "data.chat_template is set, but the record has no prompt to make a user's message of (it has {}); "
        "set data.prompt_field, or remove data.chat_template",
        fields.names());
  }
  return schema;
}

std::string PreferenceConverter::description() const {
  return fmt::format(
      "preference pairs {}, as {}",
      first_.prompt ? "after " + text::in_quotes(*first_.prompt) : "that start with their prompt",
      kind() == RecordKind::chat ? "chats" : "texts");
}

std::string PreferenceConverter::options() const {
  std::vector<std::string> names;
  for (const auto& name : {names_.prompt, names_.messages, names_.role, names_.content}) {
    names.push_back(name.value_or(""));
  }
  return fmt::format("preferences {} {}", static_cast<int>(instructions_), names);
}

PreferencePair PreferenceConverter::convert_texts(Fields& fields, const Schema& schema) const {
  const std::string chosen = take_answer(fields, "chosen", "");
  const std::string rejected = take_answer(fields, "rejected", "");
  const size_t shared = schema.prompt ? 0 : implicit_prompt_bytes(chosen, rejected);
  std::string prompt =
      schema.prompt ? fields.require_text(*schema.prompt, "prompt_field") : chosen.substr(0, shared);
  if (schema.prompt && is_instruction(*schema.prompt)) {
    prompt = as_lines(take_instruction(fields, prompt, {}).messages);
  }
  return {.chosen = {.prompt = prompt, .completion = chosen.substr(shared)},
          .rejected = {.prompt = prompt, .completion = rejected.substr(shared)}};
}

Messages PreferenceConverter::take_side(Fields& fields, const std::string& name) const {
  if (!is_conversational(fields.peek(name))) {
    return {{"assistant", take_answer(fields, name, "")}};
  }
  Chat side;
  add_messages(fields.take(name), name, names_, side);
  if (side.messages.empty()) {
    throw bad_input(R"("{}" has no messages; correct or remove the record)", name);
  }
  return side.messages;
}

// It has no messages if the sides are whole conversations, which many data sets keep beside their prompt.
Chat PreferenceConverter::take_prompt(Fields& fields, const std::string& name, const Messages& chosen) const {
  Chat prompt;
  if (!is_conversational(fields.peek(name))) {
    if (is_answer(chosen)) {
      prompt = take_instruction(fields, fields.require_text(name, "prompt_field"), {name});
    } else if (std::ranges::any_of(chosen, [&](const ChatMessage& message) {
                 return message.content && fields.peek(name) == RecordValue::string(*message.content);
               })) {
      fields.take(name);
    }
    return prompt;
  }
  add_messages(fields.take(name), name, names_, prompt);
  if (!is_answer(chosen) && shared_messages(prompt.messages, chosen) == prompt.messages.size()) {
    prompt.messages.clear();
  }
  return prompt;
}

PreferencePair PreferenceConverter::convert_chats(Fields& fields, const Schema& schema) const {
  const Messages chosen = take_side(fields, "chosen");
  const Messages rejected = take_side(fields, "rejected");
  Chat prompt = schema.prompt ? take_prompt(fields, *schema.prompt, chosen) : Chat();
  add_variables(fields, /*has_bare_functions=*/schema.prompt == "conversations" ||
                            is_instruction(schema.prompt.value_or("")),
                prompt);

  size_t prompt_size = prompt.messages.size();
  if (prompt.messages.empty() || !is_answer(chosen)) {
    prompt_size += std::min({shared_messages(chosen, rejected), chosen.size() - 1, rejected.size() - 1});
  }
  const auto side_with = [&](const Messages& answer, const char* name) {
    DataRecord side{.chat = prompt};
    Messages& messages = side.chat.messages;
    messages.insert(messages.end(), answer.begin(), answer.end());
    mark_prompt(messages, prompt_size, name);
    add_system(fields, side.chat);
    messages.front().is_trained = false;
    return side;
  };
  return {.chosen = side_with(chosen, "chosen"), .rejected = side_with(rejected, "rejected")};
}

PreferencePair PreferenceConverter::convert(const RecordValue& value) const {
  Fields fields(value, "the record");
  const Schema schema = schema_of(fields);
  if (schema.kind != kind()) {
    const auto name = [](RecordKind kind) { return kind == RecordKind::chat ? "chats" : "texts"; };
    throw bad_input(
        "the record is a pair of {} (it has {}), but the first is of {}; make each kind a corpus of a "
        "[[data.mix]]",
        name(schema.kind), fields.names(), name(kind()));
  }
  PreferencePair pair =
      kind() == RecordKind::chat ? convert_chats(fields, schema) : convert_texts(fields, schema);
  for (const auto& [name, field] : fields.left()) {
    refuse_if_meaningful(name, field, pair.chosen, kind());
    pair.chosen.unused_fields.push_back(name);
  }
  return pair;
}

}  // namespace braid::data
