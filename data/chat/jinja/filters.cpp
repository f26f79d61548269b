#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "data/chat/jinja/builtins.h"
#include "data/tokenizers/characters/utf8.h"
#include "support/text.h"

namespace braid::data::text::jinja {
namespace {

// `path` is as "function.name".
Value attribute_of(Value subject, const Value& path) {
  if (!path.is_string()) {
    return item_of(subject, path);
  }
  for (const std::string& key : split_at(path.as_string(), ".")) {
    subject = subject.member(key);
  }
  return subject;
}

// Those of `arguments` from `first` on, which each of `uses` items is to be given.
Arguments arguments_from(const Arguments& arguments, size_t first, size_t uses) {
  Arguments rest{.named = arguments.named};
  for (size_t i = first; i < arguments.positional.size(); ++i) {
    rest.positional.push_back(arguments.positional[i]);
  }
  limit_weight(uses * (Value::list(arguments.positional).weight() + Value::dict(arguments.named).weight()));
  return rest;
}

Value select(const std::string& name, const Value& subject, const Arguments& arguments) {
  const List& given = arguments.positional;
  const size_t test = name.ends_with("attr") ? 1 : 0;
  if (given.size() < test) {
    throw bad_input("the filter {} needs an attribute", name);
  }
  List items = subject.is_true() ? subject.elements() : List{};
  const Arguments rest = arguments_from(arguments, test + 1, items.size());
  std::erase_if(items, [&](const Value& item) {
    const Value tested = test == 1 ? attribute_of(item, given[0]) : item;
    const bool passes =
        given.size() > test ? passes_test(given[test].as_string(), tested, rest) : tested.is_true();
    return passes != name.starts_with("select");
  });
  return Value::list(std::move(items));
}

Value map_filter(const Value& subject, const Arguments& arguments) {
  List items = subject.is_true() ? subject.elements() : List{};
  const Arguments rest = arguments_from(arguments, 1, items.size());
  size_t weight = 0;
  for (Value& item : items) {
    if (arguments.positional.empty()) {
      const auto [path, otherwise] = arguments.take("attribute", "default");
      item = attribute_of(item, path);
      if (!item.is_defined() && otherwise.is_given()) {
        item = otherwise;
      }
    } else {
      const std::string& filter = arguments.positional[0].as_string();
      if (filter == "map") {
        throw bad_input("a map of maps is not supported");
      }
      item = apply_filter(filter, item, rest).part_of(item);
    }
    limit_weight(weight += item.weight());
  }
  return Value::list(std::move(items));
}

Value join_filter(const Value& subject, const Arguments& arguments) {
  const auto [separator, path] = arguments.take("d", "attribute");
  List items = subject.elements();
  for (Value& item : items) {
    item = apply_operator("~", Value(), path.is_given() ? attribute_of(item, path) : item);
  }
  return call_method("join", Value::string(to_text(separator)), {{Value::list(std::move(items))}});
}

// What `sort`, `dictsort` and `unique` compare.
Value sort_key(const Value& item, const Value& path, const Value& is_case_sensitive) {
  const Value key = path.is_given() ? attribute_of(item, path) : item;
  return key.is_string() && !is_case_sensitive.is_true() ? call_method("lower", key, {}) : key;
}

bool precedes(const Value& left, const Value& right) { return apply_operator("<", left, right).is_true(); }

Value sorted(const Value& subject, const Value& path, const Value& is_case_sensitive,
             const Value& is_reversed) {
  std::vector<std::pair<Value, Value>> keyed;
  for (const Value& item : subject.elements()) {
    keyed.emplace_back(sort_key(item, path, is_case_sensitive), item);
  }
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return is_reversed.is_true() ? precedes(b.first, a.first) : precedes(a.first, b.first);
  });
  List items;
  for (const auto& [key, item] : keyed) {
    items.push_back(item);
  }
  return Value::list(std::move(items));
}

Value unique(const Value& subject, const Arguments& arguments) {
  const auto [is_case_sensitive, path] = arguments.take("case_sensitive", "attribute");
  std::set<std::string> seen;
  List items;
  for (const Value& item : subject.elements()) {
    if (seen.insert(to_json(sort_key(item, path, is_case_sensitive))).second) {
      items.push_back(item);
    }
  }
  return Value::list(std::move(items));
}

Value json_filter(const Value& subject, const Arguments& arguments) {
  const auto [is_ascii_only, indent, separators, sorts_keys] =
      arguments.take("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.sorts_keys = sorts_keys.is_true(), .is_ascii_only = is_ascii_only.is_true()};
  if (indent.is_given()) {
    style.indent = indent.as_integer();
    style.item_separator = ",";
  }
  if (separators.is_given()) {
    style.item_separator = item_of(separators, Value::integer(0)).as_string();
    style.key_separator = item_of(separators, Value::integer(1)).as_string();
  }
  return Value::string(to_json(subject, style));
}

Value indented(const Value& subject, const Arguments& arguments) {
  const auto [width, includes_first] = arguments.take("width", "first");
  const Value spaces =
      apply_operator("*", Value::string(" "), width.is_defined() ? width : Value::integer(4));
  const std::string text = to_text(subject);
  std::string result = includes_first.is_true() ? spaces.as_string() : "";
  for (size_t at = 0; at < text.size(); ++at) {
    result += text[at];
    if (text[at] == '\n' && at + 1 < text.size() && text[at + 1] != '\n') {
      result += spaces.as_string();
    }
    limit_weight(result.size());
  }
  return Value::string(result);
}

// Unlike the method, the filter starts a word only after a space, a hyphen or an opening bracket.
Value title(const Value& subject) {
  std::string text = call_method("lower", Value::string(to_text(subject)), {}).as_string();
  bool is_start = true;
  for (char& c : text) {
    if (is_start && c >= 'a' && c <= 'z') {
      c = static_cast<char>(c - 'a' + 'A');
    }
    is_start = is_python_space(c) || std::string_view("-({[<").find(c) != std::string_view::npos;
  }
  return Value::string(text);
}

Value to_integer(const Value& subject) {
  if (subject.is_intact()) {
    return Value::integer(subject.as_integer());
  }
  if (subject.is_number() && std::abs(subject.as_real()) < 1e18) {
    return Value::integer(static_cast<int64_t>(subject.as_real()));
  }
  if (const auto number = parse_integer(to_text(subject))) {
    return Value::integer(*number);
  }
  throw subject.mismatch("a number or its digits");
}

Value length_of(const Value& subject) {
  const size_t length = subject.is_string() ? count_characters(subject.as_string())
                        : subject.is_list() ? subject.as_list().size()
                                            : subject.elements().size();
  return Value::integer(static_cast<int64_t>(length));
}

Value plain_filter(const std::string& name, const Value& subject) {
  if (name == "length" || name == "count") {
    return length_of(subject);
  }
  if (name == "string" || name == "safe") {
    return Value::string(to_text(subject));
  }
  if (name == "list") {
    return Value::list(subject.elements());
  }
  if (name == "int") {
    return to_integer(subject);
  }
  if (name == "float") {
    return Value::real(subject.as_real());
  }
  if (name == "title") {
    return title(subject);
  }
  if (name == "items") {
    return subject.is_defined() ? call_method(name, subject, {}) : Value::list({});
  }
  if (name == "first" || name == "last") {
    return item_of(Value::list(subject.elements()), Value::integer(name == "first" ? 0 : -1));
  }
  if (name == "reverse") {
    return slice_of(subject.is_string() ? subject : Value::list(subject.elements()), {}, {},
                    Value::integer(-1));
  }
  throw bad_input("the filter {} is not supported", excerpt(name));
}

bool plain_test(const std::string& name, const Value& subject) {
  if (name == "defined" || name == "undefined") {
    return subject.is_defined() == (name == "defined");
  }
  if (name == "none") {
    return subject.kind() == Value::Kind::none;
  }
  if (name == "boolean") {
    return subject.kind() == Value::Kind::boolean;
  }
  if (name == "true" || name == "false") {
    return subject.kind() == Value::Kind::boolean && subject.is_true() == (name == "true");
  }
  if (name == "integer") {
    return subject.kind() == Value::Kind::integer;
  }
  if (name == "float") {
    return subject.kind() == Value::Kind::real;
  }
  if (name == "number") {
    return subject.is_number();
  }
  if (name == "string") {
    return subject.is_string();
  }
  if (name == "mapping") {
    return subject.is_dict();
  }
  if (name == "iterable" || name == "sequence") {
    return subject.is_string() || subject.is_list() || subject.is_dict() || !subject.is_defined();
  }
  if (name == "odd" || name == "even") {
    return (subject.as_integer() % 2 == 0) == (name == "even");
  }
  throw bad_input("the test {} is not supported", excerpt(name));
}

}  // namespace

Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (name == "trim") {
    return call_method("strip", Value::string(to_text(subject)), arguments);
  }
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "replace") {
    return call_method(name, Value::string(to_text(subject)), arguments);
  }
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return select(name, subject, arguments);
  }
  if (name == "map") {
    return map_filter(subject, arguments);
  }
  if (name == "join") {
    return join_filter(subject, arguments);
  }
  if (name == "default" || name == "d") {
    const auto [otherwise, is_for_false_too] = arguments.take("default_value", "boolean");
    if (is_for_false_too.is_true() ? subject.is_true() : subject.is_defined()) {
      return subject;
    }
    return otherwise.is_defined() ? otherwise : Value::string("");
  }
  if (name == "tojson") {
    return json_filter(subject, arguments);
  }
  if (name == "unique") {
    return unique(subject, arguments);
  }
  if (name == "indent") {
    return indented(subject, arguments);
  }
  if (name == "sort") {
    const auto [is_reversed, is_case_sensitive, path] =
        arguments.take("reverse", "case_sensitive", "attribute");
    return sorted(subject, path, is_case_sensitive, is_reversed);
  }
  if (name == "dictsort") {
    const auto [is_case_sensitive, by, is_reversed] = arguments.take("case_sensitive", "by", "reverse");
    const Value column = Value::integer(by == Value::string("value") ? 1 : 0);
    return sorted(call_method("items", subject, {}), column, is_case_sensitive, is_reversed);
  }
  Value result = plain_filter(name, subject);
  arguments.take();
  return result;
}

bool passes_test(const std::string& name, const Value& subject, const Arguments& arguments) {
  static const std::map<std::string, std::string_view> comparisons = {
      {"eq", "=="}, {"equalto", "=="}, {"==", "=="}, {"ne", "!="}, {"!=", "!="}, {"lt", "<"},  {"<", "<"},
      {"le", "<="}, {"<=", "<="},      {"gt", ">"},  {">", ">"},   {"ge", ">="}, {">=", ">="}, {"in", "in"}};
  if (const auto found = comparisons.find(name); found != comparisons.end()) {
    return apply_operator(found->second, subject, arguments.take("other")[0]).is_true();
  }
  if (name == "sameas") {
    const Value other = arguments.take("other")[0];
    return subject.kind() == other.kind() && subject == other;
  }
  if (name == "divisibleby") {
    return !apply_operator("%", subject, arguments.take("num")[0]).is_true();
  }
  const bool passes = plain_test(name, subject);
  arguments.take();
  return passes;
}

}  // namespace braid::data::text::jinja
