#include <algorithm>
#include <ctime>
#include <functional>

#include "data/chat/jinja/builtins.h"
#include "data/tokenizers/characters/unicode.h"

namespace braid::data::text::jinja {
namespace {

Value strip(std::string_view name, std::string_view text, const Arguments& arguments) {
  const auto [given] = arguments.take("chars");
  std::u32string characters;
  for (size_t at = 0; given.is_given() && at < given.as_string().size();) {
    characters += next_character(given.as_string(), at);
  }
  std::ranges::sort(characters);
  const auto is_stripped = [&, is_listed = given.is_given()](char32_t c) {
    return is_listed ? std::ranges::binary_search(characters, c) : is_python_space(c);
  };
  if (name != "rstrip") {
    text = trim_start(text, is_stripped);
  }
  return Value::string(name != "lstrip" ? trim_end(text, is_stripped) : text);
}

Value split(std::string_view text, const Arguments& arguments) {
  const auto [separator, limit] = arguments.take("sep", "maxsplit");
  const int64_t most = limit.is_given() ? limit.as_integer() : -1;
  const bool is_by_space = !separator.is_given();
  if (!is_by_space && separator.as_string().empty()) {
    throw bad_input("the separator of a split is empty");
  }
  List parts;
  while (true) {
    limit_weight(parts.size() * item_weight);
    if (is_by_space) {
      text = trim_start(text, is_python_space);
    }
    if (is_by_space && text.empty()) {
      break;
    }
    const size_t end = std::ssize(parts) == most ? std::string_view::npos
                       : is_by_space ? text.size() - trim_start(text, std::not_fn(is_python_space)).size()
                                     : find_text(text, separator.as_string());
    parts.push_back(Value::string(text.substr(0, end)));
    if (end == std::string_view::npos) {
      break;
    }
    text.remove_prefix(end + (is_by_space ? 0 : separator.as_string().size()));
  }
  return Value::list(std::move(parts));
}

Value replace(std::string_view text, const Arguments& arguments) {
  const auto [old, replacement, limit] = arguments.take("old", "new", "count");
  if (old.as_string().empty()) {
    throw bad_input("replacing the empty string is not supported");
  }
  const int64_t most = limit.is_given() ? limit.as_integer() : -1;
  std::string result;
  for (int64_t done = 0; done != most; ++done) {
    const size_t found = find_text(text, old.as_string());
    if (found == std::string_view::npos) {
      break;
    }
    result.append(text, 0, found).append(replacement.as_string());
    limit_weight(result.size());
    text.remove_prefix(found + old.as_string().size());
  }
  return Value::string(result.append(text));
}

Value join_method(const Value& separator, const Arguments& arguments) {
  TracedText result;
  const List items = arguments.take("iterable")[0].elements();
  for (const Value& item : items) {
    if (!item.is_string()) {
      throw item.mismatch("a string");
    }
    if (&item != items.data()) {
      result.append(separator);
    }
    result.append(item);
  }
  return std::move(result).value();
}

Value change_case(std::string_view name, std::string_view text) {
  std::string result;
  bool follows_letter = false;
  for (size_t at = 0; at < text.size();) {
    const bool is_upper =
        name == "upper" || (name == "title" && !follows_letter) || (name == "capitalize" && at == 0);
    const std::string_view character = text.substr(at, character_size(text[at]));
    at += character.size();
    const bool needs_tables = character.size() > 1;
    const std::string upper = needs_tables ? to_upper_case(character)
                                           : std::string(1, static_cast<char>(std::toupper(character[0])));
    const std::string lower = needs_tables ? to_lower_case(character)
                                           : std::string(1, static_cast<char>(std::tolower(character[0])));
    follows_letter = upper != lower;
    result += is_upper ? upper : lower;
  }
  return Value::string(result);
}

Value has_affix(bool is_at_start, std::string_view text, const Arguments& arguments) {
  const auto [affix] = arguments.take("affix");
  return Value::boolean(
      std::ranges::any_of(affix.is_list() ? affix.as_list() : List{affix}, [&](const Value& one) {
        return is_at_start ? text.starts_with(one.as_string()) : text.ends_with(one.as_string());
      }));
}

Value string_method(const std::string& name, const Value& subject, const Arguments& arguments) {
  const std::string& text = subject.as_string();
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    return strip(name, text, arguments);
  }
  if (name == "startswith" || name == "endswith") {
    return has_affix(name == "startswith", text, arguments);
  }
  if (name == "split") {
    return split(text, arguments);
  }
  if (name == "replace") {
    return replace(text, arguments);
  }
  if (name == "join") {
    return join_method(subject, arguments);
  }
  if (name == "find") {
    const size_t found = find_text(text, arguments.take("sub")[0].as_string());
    return Value::integer(
        found == std::string::npos ? -1 : static_cast<int64_t>(count_characters(text.substr(0, found))));
  }
  if (name == "upper" || name == "lower" || name == "title" || name == "capitalize") {
    arguments.take();
    return change_case(name, text);
  }
  throw bad_input("the string method {} is not supported", name);
}

Value dict_method(const std::string& name, const Value& dict, const Arguments& arguments) {
  if (name == "get") {
    const auto [key, otherwise] = arguments.take("key", "default");
    const Value found = item_of(dict, key);
    return found.is_defined() ? found : otherwise.is_defined() ? otherwise : Value::none();
  }
  if (name != "keys" && name != "values" && name != "items") {
    throw bad_input("the dict method {} is not supported", name);
  }
  arguments.take();
  if (name == "keys") {
    return Value::list(dict.elements());
  }
  List items;
  for (const auto& [key, value] : dict.as_members()) {
    const Value item = value.part_of(dict);
    items.push_back(name == "values" ? item : Value::list({Value::string(key).part_of(dict), item}));
  }
  return Value::list(std::move(items));
}

Value range(const Arguments& arguments) {
  const auto [first, second, third] = arguments.take("start", "stop", "step");
  const int64_t stop = (second.is_defined() ? second : first).as_integer();
  const int64_t step = third.is_defined() ? third.as_integer() : 1;
  if (step == 0) {
    throw bad_input("the step of a range is 0");
  }
  List items;
  for (int64_t i = second.is_defined() ? first.as_integer() : 0; step > 0 ? i < stop : i > stop;) {
    constexpr size_t most = 100'000;
    if (items.size() == most) {
      throw bad_input("a range has more than {} items", most);
    }
    items.push_back(Value::integer(i));
    if (__builtin_add_overflow(i, step, &i)) {
      break;
    }
  }
  return Value::list(std::move(items));
}

}  // namespace

Value call_method(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (subject.is_string()) {
    return string_method(name, subject, arguments);
  }
  if (subject.is_dict()) {
    return dict_method(name, subject, arguments);
  }
  throw subject.mismatch(fmt::format("a string or a dict with the method {}", name));
}

Value format_date(const std::string& date, const std::string& format) {
  std::tm day{};
  ::strptime(date.c_str(), "%Y-%m-%d", &day);
  std::array<char, 256> text{};
  const size_t size = std::strftime(text.data(), text.size(), format.c_str(), &day);
  return Value::string(repair_utf8({text.data(), size}));
}

Value call_function(const std::string& name, const Arguments& arguments) {
  if (name == "raise_exception") {
    throw Refusal(to_text(arguments.take("message")[0]));
  }
  if (name == "range") {
    return range(arguments);
  }
  if (name != "namespace" && name != "dict") {
    throw bad_input("the function {} is not supported", name);
  }
  Members members;
  for (const Value& dict : arguments.positional) {
    for (const auto& [key, value] : dict.as_members()) {
      members.emplace_back(key, value.part_of(dict));
    }
  }
  members.insert(members.end(), arguments.named.begin(), arguments.named.end());
  return name == "dict" ? Value::dict(members) : Value::name_space(members);
}

}  // namespace braid::data::text::jinja
