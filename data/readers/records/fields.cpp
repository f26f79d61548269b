#include "data/readers/records/fields.h"

#include <algorithm>

#include "data/chat/jinja/from_json.h"
#include "data/chat/jinja/interpreter.h"
#include "support/text.h"

namespace braid::data {

std::string type_of(const RecordValue& value) {
  if (value.is_string()) {
    return "a string";
  }
  if (value.is_list()) {
    return "an array";
  }
  if (value.is_dict()) {
    return "an object";
  }
  if (value.kind() == RecordValue::Kind::boolean) {
    return "a boolean";
  }
  return value.is_number() ? "a number" : "null";
}

bool has_content(const RecordValue& value) { return value.is_number() || value.is_true(); }

RecordValue structured(const RecordValue& value, std::string_view subject) {
  if (!value.is_string()) {
    return value;
  }
  try {
    return text::jinja::from_json(value.as_string());
  } catch (const text::jinja::NotJson& error) {
    try {
      return text::jinja::evaluate_literal(value.as_string());
    } catch (const Error&) {
      throw bad_input("{} is the text {}, and {}; write it with json.dumps", subject,
                      text::excerpt(value.as_string()), error.what());
    }
  }
}

Fields::Fields(RecordValue dict, std::string subject)
    : dict_(std::move(dict)), subject_(std::move(subject)), is_taken_(dict_.as_members().size()) {
  for (const auto& [name, value] : dict_.as_members()) {
    plain_names_.push_back(lower_case(trimmed(name)));
  }
}

size_t Fields::index_of(std::string_view name) const {
  const text::jinja::Members& members = dict_.as_members();
  const size_t exact =
      std::ranges::find(members, name, &text::jinja::Members::value_type::first) - members.begin();
  if (exact < members.size()) {
    return exact;
  }
  return std::ranges::find(plain_names_, lower_case(std::string(name))) - plain_names_.begin();
}

RecordValue Fields::peek(std::string_view name) const {
  const size_t index = index_of(name);
  return index < is_taken_.size() ? dict_.as_members()[index].second : RecordValue();
}

std::optional<std::string> Fields::first_of(std::initializer_list<std::string_view> names) const {
  const auto* const found =
      std::ranges::find_if(names, [&](std::string_view name) { return peek(name).is_given(); });
  return found != names.end() ? std::optional<std::string>(*found) : std::nullopt;
}

RecordValue Fields::take(std::string_view name) {
  if (const size_t index = index_of(name); index < is_taken_.size()) {
    is_taken_[index] = true;
  }
  return peek(name);
}

RecordValue Fields::require(const std::string& name, std::string_view key) {
  RecordValue value = take(name);
  if (value.is_defined()) {
    return value;
  }
  throw bad_input(R"({} has no field "{}" (it has {}); set data.{}, or correct the record)", subject_, name,
                  names(), key);
}

std::string Fields::require_text(const std::string& name, std::string_view key) {
  const RecordValue value = require(name, key);
  if (!value.is_string()) {
    throw wrong_type(name, "a string", key);
  }
  return value.as_string();
}

std::string Fields::optional_text(const std::optional<std::string>& name) {
  const RecordValue value = name ? take(*name) : RecordValue();
  if (name && value.is_given() && !value.is_string()) {
    throw wrong_type(*name, "a string");
  }
  return value.is_given() ? value.as_string() : "";
}

text::jinja::Members Fields::left() const {
  text::jinja::Members members;
  for (size_t index = 0; index < is_taken_.size(); ++index) {
    const auto& member = dict_.as_members()[index];
    if (!is_taken_[index] && member.second.is_given()) {
      members.push_back(member);
    }
  }
  return members;
}

std::string Fields::names() const {
  constexpr size_t max_fields = 12;
  std::string list;
  size_t count = 0;
  for (const auto& [name, value] : dict_.as_members()) {
    if (++count > max_fields) {
      return list + ", and more";
    }
    list += (count > 1 ? ", " : "") + text::excerpt(name);
  }
  return count > 0 ? list : "none";
}

Error Fields::wrong_type(std::string_view name, std::string_view wanted, std::string_view key) const {
  const RecordValue value = peek(name);
  std::string advice =
      "correct or remove the record" + (key.empty() ? "" : fmt::format(", or set data.{}", key));
  if (value.is_dict() && value.member("0").is_defined()) {
    advice = R"(pandas has written the table by columns, so give to_json orient="records")";
  }
  return bad_input(R"("{}" of {} is {}, but must be {}; {})", name, subject_, type_of(value), wanted, advice);
}

}  // namespace braid::data
