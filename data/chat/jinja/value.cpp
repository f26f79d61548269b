#include "data/chat/jinja/value.h"

#include <algorithm>

namespace braid::data::text::jinja {

struct Value::Content {
  std::string text;
  List items;
  Members members;
  std::vector<Trace> traces;        // Of a string that is from several inputs, or only partly from one.
  Origin first_origin = no_origin;  // Among those, or among the items.
  size_t weight = 0;
  int depth = 0;
};

namespace {

void put(Members& members, const std::string& key, const Value& value) {
  if (const auto found = std::ranges::find(members, key, &Members::value_type::first);
      found != members.end()) {
    found->second = value;
    return;
  }
  if (members.size() == max_members) {
    throw bad_input("a dict has more than {} keys", max_members);
  }
  members.emplace_back(key, value);
}

}  // namespace

void limit_weight(size_t weight) {
  if (weight > max_weight) {
    throw bad_input("it makes more than {} MiB of text or items", max_weight >> 20);
  }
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
  if (content.depth > max_value_depth) {
    throw bad_input("a value nests more than {} deep", max_value_depth);
  }
  if (content.first_origin == no_origin) {
    content.first_origin = item.first_origin();
  }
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

Value Value::long_integer(double number, std::string digits) {
  Value value(Value::Kind::real, {.text = std::move(digits)});
  value.real_ = number;
  return value;
}

std::string_view Value::digits() const { return content_ ? std::string_view(content_->text) : ""; }

Value Value::string(std::string_view text) {
  limit_weight(text.size());
  return Value(Value::Kind::string, {.text = std::string(text), .weight = text.size()});
}

Value Value::list(List items) {
  Content content{.items = std::move(items)};
  for (const Value& item : content.items) {
    admit(content, item);
  }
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
  if (is_string()) {
    return !as_string().empty();
  }
  return is_number() ? real_ != 0 : kind_ == Value::Kind::name_space || weight() > 0;
}
size_t Value::weight() const { return content_ ? content_->weight : 0; }

int64_t Value::as_integer() const { return is_intact() ? integer_ : throw mismatch("an integer"); }
double Value::as_real() const { return is_number() ? real_ : throw mismatch("a number"); }
const std::string& Value::as_string() const {
  return is_string() ? content_->text : throw mismatch("a string");
}
const List& Value::as_list() const { return is_list() ? content_->items : throw mismatch("a list"); }
const Members& Value::as_members() const { return is_dict() ? content_->members : throw mismatch("a dict"); }

Value Value::member(std::string_view key) const {
  if (!is_defined()) {
    throw mismatch(fmt::format("something with {}", excerpt(key)));
  }
  if (content_) {
    for (const auto& [name, value] : content_->members) {
      if (name == key) {
        return value.part_of(*this);
      }
    }
  }
  return undefined(std::string(key));
}

void Value::set_member(const std::string& key, const Value& value) const {
  if (kind_ != Value::Kind::name_space) {
    throw mismatch("a namespace");
  }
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
    for (const auto& [key, value] : as_members()) {
      result.push_back(string(key));
    }
  } else if (is_defined()) {
    result = as_list();
  }
  for (Value& element : result) {
    element = element.part_of(*this);
  }
  return result;
}

Origin Value::first_origin() const {
  return origin_ == no_origin && content_ ? content_->first_origin : origin_;
}

Value Value::from(Origin origin) const {
  Value value = *this;
  value.origin_ = origin;
  return value;
}

Value Value::part_of(const Value& whole) const {
  return first_origin() == no_origin ? from(whole.origin_) : *this;
}

Value Value::made_from(const Value& source) const {
  if (first_origin() != no_origin || source.first_origin() == no_origin) {
    return *this;
  }
  const bool is_mixed = is_string() && source.is_string() && source.origin_ == no_origin;
  const size_t start = is_mixed ? find_text(source.as_string(), as_string()) : std::string::npos;
  if (start == std::string::npos) {
    return from(source.first_origin());
  }
  // As after `trim`, or a slice.
  TracedText part{.text = as_string()};
  const size_t end = start + part.text.size();
  for (const auto& [extent, origin] : source.content_->traces) {
    if (extent.end < start || extent.begin > end) {
      continue;
    }
    part.traces.push_back(
        {{std::max(extent.begin, start) - start, std::min(extent.end, end) - start}, origin});
  }
  return std::move(part).value();
}

void TracedText::append(const Value& value) {
  const size_t start = text.size();
  text += value.is_string() ? std::string_view(value.as_string()) : std::string_view(to_text(value));
  const auto add = [&](Extent extent, Origin origin) {
    if (!traces.empty() && traces.back().origin == origin && traces.back().extent.end == extent.begin) {
      traces.back().extent.end = extent.end;
    } else {
      traces.push_back({extent, origin});
    }
  };
  if (value.is_string() && value.origin_ == no_origin) {
    for (const auto& [extent, origin] : value.content_->traces) {
      add({start + extent.begin, start + extent.end}, origin);
    }
  } else if (value.first_origin() != no_origin) {
    add({start, text.size()}, value.first_origin());
  }
  limit_weight(text.size() + traces.size() * item_weight);
}

Value TracedText::value() && {
  const Origin first = traces.empty() ? no_origin : traces.front().origin;
  const bool is_from_one = traces.size() == 1 && traces.front().extent.size() == text.size();
  if (is_from_one) {
    traces.clear();
  }
  const size_t weight = text.size() + traces.size() * item_weight;
  const Value string(
      Value::Kind::string,
      {.text = std::move(text), .traces = std::move(traces), .first_origin = first, .weight = weight});
  return is_from_one ? string.from(first) : string;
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
  if (is_intact() && other.is_intact()) {
    return integer_ == other.integer_;
  }
  if (is_number() && other.is_number()) {
    return real_ == other.real_;
  }
  if (kind_ != other.kind_) {
    return false;
  }
  if (is_string()) {
    return as_string() == other.as_string();
  }
  if (is_list()) {
    return as_list() == other.as_list();
  }
  if (!is_dict()) {
    return kind_ != Value::Kind::name_space || content_ == other.content_;
  }
  return as_members().size() == other.as_members().size() &&
         std::ranges::all_of(as_members(),
                             [&](const auto& pair) { return other.member(pair.first) == pair.second; });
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
    if (found == names.end()) {
      throw bad_input("the argument {} is not supported there", name);
    }
    values[found - names.begin()] = value;
  }
}

}  // namespace braid::data::text::jinja
