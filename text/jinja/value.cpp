#include "text/jinja/value.h"

#include <algorithm>

#include "text/characters/utf8.h"

namespace braid::text::jinja {

struct Value::Content {
  std::string text;
  List items;
  Members members;
  size_t weight = 0;
  int depth = 0;
};

namespace {

constexpr int most_depth = 32;
constexpr size_t most_members = 256;

void put(Members& members, const std::string& key, const Value& value) {
  if (const auto found = std::ranges::find(members, key, &Members::value_type::first);
      found != members.end()) {
    found->second = value;
    return;
  }
  if (members.size() == most_members) throw bad_input("a dict has more than {} keys", most_members);
  members.emplace_back(key, value);
}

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
      if (c == '\\' || c == static_cast<char32_t>(quote)) result += '\\';
      append_character(result, c);
    }
  }
  return result + quote;
}

// Writes values as Python's source, or as JSON.
struct Writer {
  bool is_json;
  int64_t indent = -1;
  std::string text;

  void write(const Value& value, int64_t depth) {
    limit_weight(text.size());
    if (value.is_string()) {
      text += is_json ? in_quotes(value.as_string()) : python_quoted(value.as_string());
    } else if (value.is_list()) {
      write_each("[]", value.as_list(), depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (value.is_dict()) {
      write_each("{}", value.as_members(), depth, [&](const auto& member) {
        write(Value::string(member.first), depth);
        text += ": ";
        write(member.second, depth + 1);
      });
    } else {
      text += scalar(value);
    }
  }

  void write_each(std::string_view brackets, const auto& items, int64_t depth, const auto& write_item) {
    text += brackets[0];
    for (const auto& item : items) {
      if (&item != items.data()) text += indent < 0 ? ", " : ",";
      break_line(depth + 1);
      write_item(item);
    }
    if (!items.empty()) break_line(depth);
    text += brackets[1];
  }

  void break_line(int64_t depth) {
    if (indent >= 0) text.append("\n").append(indent * depth, ' ');
  }

  std::string scalar(const Value& value) const {
    if (value.kind() == Value::Kind::none) return is_json ? "null" : "None";
    if (value.kind() == Value::Kind::boolean && is_json) return value.is_true() ? "true" : "false";
    if (value.kind() == Value::Kind::boolean) return value.is_true() ? "True" : "False";
    if (value.kind() == Value::Kind::integer) return std::to_string(value.as_integer());
    if (value.kind() != Value::Kind::real) throw value.mismatch("something that can be written");
    const std::string digits = fmt::format("{}", value.as_real());
    return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
  }
};

}  // namespace

void limit_weight(size_t weight) {
  if (weight > most_weight) throw bad_input("it makes more than {} MiB of text or items", most_weight >> 20);
}

Value::Value(Value::Kind kind, Content content)
    : kind_(kind), content_(std::make_shared<Content>(std::move(content))) {}

void Value::admit(Content& content, const Value& item) {
  if (item.kind_ == Value::Kind::name_space) {
    throw bad_input("a namespace inside another value is not supported");
  }
  content.weight += item_weight + item.weight();
  content.depth = std::max(content.depth, 1 + (item.content_ ? item.content_->depth : 0));
  limit_weight(content.weight);
  if (content.depth > most_depth) throw bad_input("a value nests more than {} deep", most_depth);
}

Value Value::undefined(std::string name) { return Value(Value::Kind::undefined, {.text = std::move(name)}); }

Value Value::none() {
  Value value;
  value.kind_ = Value::Kind::none;
  return value;
}

Value Value::boolean(bool truth) {
  Value value = integer(truth ? 1 : 0);
  value.kind_ = Value::Kind::boolean;
  return value;
}

Value Value::integer(int64_t number) {
  Value value = real(static_cast<double>(number));
  value.kind_ = Value::Kind::integer;
  value.integer_ = number;
  return value;
}

Value Value::real(double number) {
  Value value;
  value.kind_ = Value::Kind::real;
  value.real_ = number;
  return value;
}

Value Value::string(std::string_view text) {
  limit_weight(text.size());
  return Value(Value::Kind::string, {.text = std::string(text), .weight = text.size()});
}

Value Value::list(List items) {
  Content content{.items = std::move(items)};
  for (const Value& item : content.items) admit(content, item);
  return Value(Value::Kind::list, std::move(content));
}

Value Value::dict(const Members& members) {
  Content content;
  content.members.reserve(members.size());
  for (const auto& [key, value] : members) {
    content.weight += key.size();
    admit(content, value);
    put(content.members, key, value);
  }
  return Value(Value::Kind::dict, std::move(content));
}

Value Value::name_space(const Members& members) {
  Value value = dict(members);
  value.kind_ = Value::Kind::name_space;
  return value;
}

bool Value::is_true() const {
  return is_number() ? real_ != 0 : kind_ == Value::Kind::name_space || weight() > 0;
}
size_t Value::weight() const { return content_ ? content_->weight : 0; }

int64_t Value::as_integer() const { return is_whole() ? integer_ : throw mismatch("an integer"); }
double Value::as_real() const { return is_number() ? real_ : throw mismatch("a number"); }
const std::string& Value::as_string() const {
  return is_string() ? content_->text : throw mismatch("a string");
}
const List& Value::as_list() const { return is_list() ? content_->items : throw mismatch("a list"); }
const Members& Value::as_members() const { return is_dict() ? content_->members : throw mismatch("a dict"); }

Value Value::member(std::string_view key) const {
  if (!is_defined()) throw mismatch(fmt::format("something with {}", excerpt(key)));
  if (content_) {
    for (const auto& [name, value] : content_->members) {
      if (name == key) return value;
    }
  }
  return undefined(std::string(key));
}

void Value::set_member(const std::string& key, const Value& value) const {
  if (kind_ != Value::Kind::name_space) throw mismatch("a namespace");
  Content unused;
  admit(unused, value);
  put(content_->members, key, value);
}

List Value::elements() const {
  List result;
  if (is_string()) {
    const std::string_view text = as_string();
    limit_weight(count_characters(text) * item_weight);
    for (size_t at = 0; at < text.size(); at += character_size(text[at])) {
      result.push_back(string(text.substr(at, character_size(text[at]))));
    }
  } else if (is_dict()) {
    for (const auto& [key, value] : as_members()) result.push_back(string(key));
  } else if (is_defined()) {
    result = as_list();
  }
  return result;
}

Error Value::mismatch(std::string_view needed) const {
  constexpr std::array kinds = {"an undefined value", "none",   "a boolean", "an integer", "a float",
                                "a string",           "a list", "a dict",    "a namespace"};
  if (!is_defined() && content_) {
    return bad_input("{} is undefined, but {} is needed", excerpt(content_->text), needed);
  }
  return bad_input("found {} where {} is needed", kinds[static_cast<size_t>(kind_)], needed);
}

bool Value::operator==(const Value& other) const {
  if (is_whole() && other.is_whole()) return integer_ == other.integer_;
  if (is_number() && other.is_number()) return real_ == other.real_;
  if (kind_ != other.kind_) return false;
  if (is_string()) return as_string() == other.as_string();
  if (is_list()) return as_list() == other.as_list();
  if (!is_dict()) return kind_ != Value::Kind::name_space || content_ == other.content_;
  return as_members().size() == other.as_members().size() &&
         std::ranges::all_of(as_members(),
                             [&](const auto& pair) { return other.member(pair.first) == pair.second; });
}

std::string to_text(const Value& value) {
  if (value.is_string()) return value.as_string();
  Writer writer{.is_json = false};
  if (value.is_defined()) writer.write(value, 0);
  return writer.text;
}

std::string to_json(const Value& value, int64_t indent) {
  if (indent > 64) throw bad_input("the indent is {}, but may be at most 64", indent);
  Writer writer{.is_json = true, .indent = indent};
  writer.write(value, 0);
  return writer.text;
}

bool is_python_space(char32_t character) {
  return is_space(character) || (character >= 0x1C && character <= 0x1F);
}

void Arguments::match(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) {
    throw bad_input("a call has {} arguments, but only {} are supported", positional.size(), names.size());
  }
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : named) {
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) throw bad_input("the argument {} is not supported there", name);
    values[found - names.begin()] = value;
  }
}

}  // namespace braid::text::jinja
