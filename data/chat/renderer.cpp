#include "data/chat/renderer.h"

#include <algorithm>

#include "data/chat/jinja/from_json.h"
#include "data/tokenizers/settings.h"
#include "support/text.h"

namespace braid::data::text {
namespace {

using jinja::Members;
using jinja::Value;

constexpr std::array reasoning_fields = {"reasoning_content", "reasoning", "thinking"};

Value with_member(const Value& dict, const std::string& key, const Value& value) {
  Members members = dict.as_members();
  members.emplace_back(key, value);
  return Value::dict(members);
}

Chat chat_with_call(std::optional<std::string> content, const char* arguments) {
  const Value calls = jinja::from_json(fmt::format(
      R"([{{"id": "123456789", "type": "function", "function": {{"name": "probe", "arguments": {}}}}}])",
      arguments));
  return {{{"user", "Question"}, {"assistant", std::move(content), {{"tool_calls", calls}}}}};
}

}  // namespace

size_t content_bytes_in(std::string_view text) {
  size_t count = std::ranges::count_if(text, [](unsigned char byte) { return byte > ' '; });
  for (const std::string_view tag : {"<think>", "</think>"}) {
    for (size_t at = text.find(tag); at != std::string_view::npos; at = text.find(tag, at + 1)) {
      count -= tag.size();
    }
  }
  return count;
}

ChatRenderer::ChatRenderer(std::string_view source, const Tokenizer& tokenizer, const std::string& date)
    : source_(source),
      program_(jinja::parse_template(source)),
      constants_{{"tools", Value::none()}, {"documents", Value::none()}} {
  for (const char* name : special_names) {
    if (const auto content = tokenizer.special_text(name)) {
      constants_.emplace_back(name, Value::string(*content));
    }
  }
  constants_.emplace_back("strftime_now", Value::string(date));
  find_needs();
}

void ChatRenderer::find_needs() {
  const auto text_of = [&](const Chat& chat) {
    const ChatInput input = input_for(chat);
    return attempt(input, input.messages, false).value_or(jinja::Rendering()).text;
  };
  const auto has = [](const std::string& text, const char* word) {
    return text.find(word) != std::string::npos;
  };

  const Chat plain{{{"user", "Question"}, {"assistant", "Answer"}}};
  if (!has(text_of(plain), "Answer")) {
    needs_.content_parts = true;
    needs_.content_parts = has(text_of(plain), "Answer");
  }

  constexpr const char* object = R"({"key": "value"})";
  constexpr const char* string = R"("{\"key\": \"value\"}")";
  const std::string with_null = text_of(chat_with_call({}, object)) + text_of(chat_with_call({}, string));
  const std::string with_empty = text_of(chat_with_call("", object)) + text_of(chat_with_call("", string));
  needs_.null_content = has(with_null, "probe") && (!has(with_null, "None") || has(with_empty, "None"));

  const std::string with_object = text_of(chat_with_call({}, object));
  const std::string with_string = text_of(chat_with_call({}, string));
  needs_.string_arguments = with_object.empty() && !with_string.empty();
  needs_.object_arguments = !with_object.empty() && with_object != with_string;
}

Value ChatRenderer::content_of(const ChatMessage& message, jinja::Origin origin) const {
  if (!message.content && needs_.null_content) {
    return Value::none();
  }
  Value text = Value::string(message.content.value_or("")).from(origin);
  if (!needs_.content_parts) {
    return text;
  }
  return Value::list({Value::dict({{"type", Value::string("text")}, {"text", text}})});
}

Value ChatRenderer::in_needed_form(const Value& call) const {
  if (const Value function = call.member("function"); function.is_dict()) {
    return with_member(call, "function", in_needed_form(function));
  }
  const Value arguments = call.member("arguments");
  if (needs_.string_arguments && arguments.is_dict()) {
    return with_member(call, "arguments", Value::string(jinja::to_json(arguments)));
  }
  if (!needs_.object_arguments || !arguments.is_string()) {
    return call;
  }
  const std::string& text = arguments.as_string();
  return with_member(call, "arguments", with_subject("the arguments of a tool call", [&] {
                       return jinja::from_json(text.empty() ? "{}" : text);
                     }));
}

void ChatRenderer::require_known_role(const std::string& role, size_t index) const {
  const std::vector<std::string> usual = {"system", "user", "assistant", "tool"};
  const auto is_quoted = [&](char mark) { return source_.find(mark + role + mark) != std::string::npos; };
  if (std::ranges::count(usual, role) > 0 || (!role.empty() && (is_quoted('"') || is_quoted('\'')))) {
    return;
  }
  const std::string nearest = nearest_name(role.substr(0, 40), usual);
  const bool is_typo = edit_distance(role.substr(0, 40), nearest) <= 2;
  throw bad_input("message {} has the role {}, which the template does not know; {}", index + 1,
                  excerpt(role),
                  is_typo ? fmt::format(R"(did you mean "{}"?)", nearest)
                          : R"(make it "system", "user", "assistant" or "tool")");
}

ChatInput ChatRenderer::input_for(const Chat& chat) const {
  ChatInput input;
  const auto new_part = [&](size_t message, size_t content_bytes) {
    input.parts.push_back({message, content_bytes});
    return static_cast<jinja::Origin>(input.parts.size() - 1);
  };
  for (const auto& [name, value] : chat.variables) {
    const bool is_context = (name == "tools" || name == "documents") && value.is_true();
    input.variables.emplace_back(name, is_context ? value.from(new_part(ChatInput::no_message, 1)) : value);
  }
  for (size_t index = 0; index < chat.messages.size(); ++index) {
    const ChatMessage& message = chat.messages[index];
    require_known_role(message.role, index);
    const jinja::Origin content = new_part(index, content_bytes_in(message.content.value_or("")));
    input.parts[content].is_content = true;
    const jinja::Origin reasoning = new_part(index, 0);
    Members members{{"role", Value::string(message.role)}, {"content", content_of(message, content)}};
    for (const auto& [name, value] : message.fields) {
      if (name == "tool_calls") {
        jinja::List calls;
        for (const Value& call : value.as_list()) {
          calls.push_back(in_needed_form(call).from(new_part(index, 1)));
        }
        members.emplace_back(name, Value::list(std::move(calls)));
      } else if (std::ranges::count(reasoning_fields, name) > 0 && value.is_string()) {
        input.parts[reasoning].content_bytes = content_bytes_in(value.as_string());
        members.emplace_back(name, value.from(reasoning));
      } else {
        // An answer's name belongs to its header.
        members.emplace_back(
            name, name == "name" && message.role == "assistant" ? value : value.from(new_part(index, 0)));
      }
    }
    input.messages.push_back(Value::dict(members));
  }
  return input;
}

jinja::Rendering ChatRenderer::render(const ChatInput& input, jinja::List messages,
                                      bool add_generation_prompt) const {
  Members variables = constants_;
  variables.insert(variables.end(), input.variables.begin(), input.variables.end());
  variables.emplace_back("messages", Value::list(std::move(messages)));
  variables.emplace_back("add_generation_prompt", Value::boolean(add_generation_prompt));
  return jinja::render(program_, variables);
}

std::optional<jinja::Rendering> ChatRenderer::attempt(const ChatInput& input, jinja::List messages,
                                                      bool add_generation_prompt) const {
  try {
    return render(input, std::move(messages), add_generation_prompt);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace braid::data::text
