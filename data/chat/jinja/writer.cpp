// Writes values as Python's source, or as JSON.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/chat/jinja/value.h"

namespace braid::data::text::jinja {
namespace {

std::string python_quoted(std::string_view text) {
  const auto has = [&](char mark) { return text.find(mark) != std::string_view::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  std::string result(1, quote);
  for (size_t at = 0; at < text.size();) {
    const char32_t c = next_character(text, at);
    if (c == '\n' || c == '\r' || c == '\t') {
      result += c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t";
    } else if (c < ' ' || (c >= 0x7F && c <= 0xA0)) {
      result += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      if (c == '\\' || c == static_cast<char32_t>(quote)) {
        result += '\\';
      }
      append_character(result, c);
    }
  }
  return result + quote;
}

struct Writer {
  bool is_json;
  JsonStyle style;
  std::string text;

  void write(const Value& value, int64_t depth) {
    limit_weight(text.size());
    if (value.is_string()) {
      text += quoted(value.as_string());
    } else if (value.is_list()) {
      write_each("[]", value.as_list(), depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (value.is_dict()) {
      Members members = value.as_members();
      if (style.sorts_keys) {
        std::ranges::sort(members, {}, &Members::value_type::first);
      }
      write_each("{}", members, depth, [&](const auto& member) {
        write(Value::string(member.first), depth);
        text += style.key_separator;
        write(member.second, depth + 1);
      });
    } else {
      text += scalar(value);
    }
  }

  void write_each(std::string_view brackets, const auto& items, int64_t depth, const auto& write_item) {
    text += brackets[0];
    for (const auto& item : items) {
      if (&item != items.data()) {
        text += style.item_separator;
      }
      break_line(depth + 1);
      write_item(item);
    }
    if (!items.empty()) {
      break_line(depth);
    }
    text += brackets[1];
  }

  void break_line(int64_t depth) {
    if (style.indent >= 0) {
      text.append("\n").append(style.indent * depth, ' ');
    }
  }

  std::string quoted(const std::string& string) const {
    if (!is_json) {
      return python_quoted(string);
    }
    return style.is_ascii_only ? nlohmann::json(string).dump(-1, ' ', true) : in_quotes(string);
  }

  std::string scalar(const Value& value) const {
    if (value.kind() == Value::Kind::none) {
      return is_json ? "null" : "None";
    }
    if (value.kind() == Value::Kind::boolean && is_json) {
      return value.is_true() ? "true" : "false";
    }
    if (value.kind() == Value::Kind::boolean) {
      return value.is_true() ? "True" : "False";
    }
    if (value.kind() == Value::Kind::integer) {
      return std::to_string(value.as_integer());
    }
    if (value.kind() != Value::Kind::real) {
      throw value.mismatch("something that can be written");
    }
    if (!value.digits().empty()) {
      return std::string(value.digits());
    }
    const std::string digits = fmt::format("{}", value.as_real());
    return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
  }
};

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_string()) {
    return value.as_string();
  }
  Writer writer{.is_json = false};
  if (value.is_defined()) {
    writer.write(value, 0);
  }
  return writer.text;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  if (style.indent > 64) {
    throw bad_input("the indent is {}, but may be at most 64", style.indent);
  }
  Writer writer{.is_json = true, .style = style};
  writer.write(value, 0);
  return writer.text;
}

}  // namespace braid::data::text::jinja
