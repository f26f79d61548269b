#include "data/readers/records/messages.h"

#include <algorithm>
#include <map>

#include "support/text.h"

namespace braid::data {
namespace {

using text::jinja::List;

// A single item stands for a list of it, and each may be text.
List dicts_in(const RecordValue& value, std::string_view subject) {
  const RecordValue parsed = structured(value, subject);
  List items = parsed.is_list() ? parsed.as_list() : List{parsed};
  for (RecordValue& item : items) {
    if (item.is_string() && item.as_string().starts_with('{')) {
      item = structured(item, subject);
    }
    if (!item.is_dict()) {
      throw bad_input("{} has {}, where an object must be; correct the record", subject, type_of(item));
    }
  }
  return items;
}

RecordValue as_function(const RecordValue& function) {
  if (function.member("function").is_defined()) {
    return function;
  }
  return RecordValue::dict({{"type", RecordValue::string("function")}, {"function", function}});
}

RecordValue calls_from(const RecordValue& value, bool wraps, const std::string& message) {
  const std::string subject = "the tool call of " + message;
  List calls = dicts_in(value, subject);
  for (RecordValue& call : calls) {
    const RecordValue function = as_function(call).member("function");
    if (!function.member("name").is_string()) {
      throw bad_input(R"({} has no "name"; correct the record)", subject);
    }
    if (!function.member("arguments").is_given() && function.member("parameters").is_given()) {
      // As Llama's own output has it.
      call = RecordValue::dict(
          {{"name", function.member("name")}, {"arguments", function.member("parameters")}});
    }
    if (wraps || function.member("parameters").is_given()) {
      call = as_function(call);
    }
  }
  return RecordValue::list(std::move(calls));
}

std::string usual_role(const std::string& role) {
  static const std::map<std::string, std::string> roles = {{"system", "system"},
                                                           {"user", "user"},
                                                           {"human", "user"},
                                                           {"assistant", "assistant"},
                                                           {"gpt", "assistant"},
                                                           {"model", "assistant"},
                                                           {"chatgpt", "assistant"},
                                                           {"tool", "tool"},
                                                           {"observation", "tool"},
                                                           {"function", "tool"},
                                                           {"functioncall", "function_call"}};
  const auto found = roles.find(plain_name(role));
  return found != roles.end() ? found->second : role;
}

std::string text_of_parts(const List& parts, const std::string& message) {
  std::string text;
  for (const RecordValue& part : parts) {
    const RecordValue type = part.member("type");
    if (type.is_string() && type.as_string() != "text") {
      throw bad_input("{} has a part of the type {}, but Braid trains on text alone; remove the record",
                      message, text::excerpt(type.as_string()));
    }
    const RecordValue words = part.is_string() ? part : part.member("text");
    if (!words.is_string()) {
      throw bad_input(R"({} has a part with no "text"; correct the record)", message);
    }
    text += words.as_string();
  }
  return text;
}

// As a tool's result can be, instead of parts of a message.
bool is_data(const RecordValue& content) {
  const auto is_part = [](const RecordValue& item) {
    return item.member("type").is_string() && item.as_members().size() <= 2;
  };
  return content.is_dict() || (content.is_list() && !std::ranges::all_of(content.as_list(), is_part));
}

// The loss weight of a message: OpenAI's field, and those of Axolotl, ms-swift and torchtune.
bool take_weight(Fields& fields) {
  bool is_trained = true;
  for (const std::string_view name : {"weight", "train", "training", "loss", "masked"}) {
    const RecordValue value = fields.take(name);
    if (!value.is_given()) {
      continue;
    }
    if (!value.is_number() || (value.as_real() != 0 && value.as_real() != 1)) {
      throw bad_input(R"("{}" of {} is {:.40}, but must be 0 or 1; correct the record)", name,
                      fields.subject(), to_json(value));
    }
    is_trained = is_trained && value.is_true() != (name == "masked");
  }
  return is_trained;
}

ChatMessage message_from(Fields fields, const FieldNames& names) {
  const std::string role_name = names.role.value_or(fields.first_of({"role", "from"}).value_or("role"));
  const std::string content_name = names.content.value_or(
      fields.first_of({"content", "value"}).value_or(role_name == "from" ? "value" : "content"));
  ChatMessage message{.role = usual_role(fields.require_text(role_name, "role_field")),
                      .is_trained = take_weight(fields)};
  if (message.role == "function_call") {
    message.role = "assistant";
    message.fields = {
        {"tool_calls", calls_from(fields.require(content_name, "content_field"), true, fields.subject())}};
  }
  for (const char* name : {"tool_calls", "function_call"}) {
    const RecordValue calls = fields.take(name);
    if (!has_content(calls)) {
      continue;
    }
    const RecordValue list = calls_from(calls, name == std::string_view("function_call"), fields.subject());
    if (list.is_true()) {
      message.fields = {{"tool_calls", list}};
    }
  }

  const bool has_calls = !message.fields.empty();
  const bool is_all_call = usual_role(fields.peek(role_name).as_string()) == "function_call";
  const RecordValue content =
      has_calls ? fields.take(content_name) : fields.require(content_name, "content_field");
  if (message.role == "tool" && is_data(content)) {
    message.content = to_json(content);
  } else if (content.is_list() && !is_all_call) {
    message.content = text_of_parts(content.as_list(), fields.subject());
  } else if (content.is_string() && !is_all_call) {
    message.content = content.as_string();
  } else if (!is_all_call && (content.is_given() || !has_calls)) {
    throw fields.wrong_type(content_name, "a string", "content_field");
  }
  for (const char* name : {"image", "images", "audio", "video"}) {
    if (!has_content(fields.peek(name))) {
      continue;
    }
    throw bad_input(R"({} has "{}", but Braid trains on text alone; remove the record)", fields.subject(),
                    name);
  }
  for (auto& field : fields.left()) {
    message.fields.push_back(std::move(field));
  }
  return message;
}

}  // namespace

void add_messages(const RecordValue& list, const std::string& field, const FieldNames& names, Chat& chat) {
  for (const RecordValue& item : dicts_in(list, text::in_quotes(field))) {
    const RecordValue question = item.member("input");
    const RecordValue answer = item.member("output");
    if (question.is_string() && answer.is_string() && item.as_members().size() == 2) {
      chat.messages.insert(chat.messages.end(),
                           {{"user", question.as_string()}, {"assistant", answer.as_string()}});
    } else {
      chat.messages.push_back(
          message_from({item, fmt::format("message {}", chat.messages.size() + 1)}, names));
    }
  }
}

bool holds_messages(const RecordValue& value) {
  if (!value.is_string()) {
    return value.is_list();
  }
  constexpr std::array starts = {R"([{"role":)", R"([{"content":)", "[{'role':", "[{'content':"};
  return std::ranges::any_of(starts, [&](const char* start) { return value.as_string().starts_with(start); });
}

RecordValue tools_from(const RecordValue& value, bool wraps) {
  const RecordValue parsed = has_content(value) ? structured(value, R"("tools")") : RecordValue();
  if (!has_content(parsed)) {
    return {};
  }
  List tools = dicts_in(parsed, R"("tools")");
  for (RecordValue& tool : tools) {
    if (wraps) {
      tool = as_function(tool);
    }
  }
  return RecordValue::list(std::move(tools));
}

}  // namespace braid::data
