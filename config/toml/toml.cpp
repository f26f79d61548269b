#include "config/toml/toml.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <sstream>

#include "config/toml/toml_library.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::config {
namespace {

constexpr int max_toml_depth = 32;  // Of brackets, and of a key's dotted parts.
constexpr int max_toml_items = 200'000;
constexpr size_t max_toml_key_bytes = 256;

// The index of the last byte of the string or comment that starts at `start`, or `start` if none does.
size_t end_of_quoted(std::string_view text, size_t start) {
  const char mark = text[start];
  if (mark == '#') {
    return std::min(text.find('\n', start), text.size()) - 1;
  }
  if (mark != '"' && mark != '\'') {
    return start;
  }
  const std::string triple(3, mark);
  const bool is_multiline = text.substr(start).starts_with(triple);
  for (size_t at = start + (is_multiline ? 3 : 1); at < text.size(); ++at) {
    if (text[at] == '\\' && mark == '"') {
      ++at;
    } else if (!is_multiline && text[at] == mark) {
      return at;
    } else if (is_multiline && text.substr(at).starts_with(triple)) {
      // The string itself may end in a quotation mark or two.
      return std::min({text.find_first_not_of(mark, at), text.size(), at + 5}) - 1;
    }
  }
  return text.size();
}

// It must run before toml++, which recurses once for each part of a key. `source` is for messages.
void check_toml_limits(std::string_view text, const std::string& source) {
  int brackets = 0;
  int parts = 1;
  int items = 0;
  for (size_t at = 0; at < text.size(); at = end_of_quoted(text, at) + 1) {
    const auto is_one_of = [&](std::string_view marks) {
      return marks.find(text[at]) != std::string_view::npos;
    };
    if (!is_one_of(".=,[]{}\n")) {
      continue;
    }
    parts = is_one_of(".") ? parts + 1 : 1;
    brackets += is_one_of("[{") ? 1 : is_one_of("]}") && brackets > 0 ? -1 : 0;
    items += is_one_of(".=,[{") ? 1 : 0;
    const auto refusal = [&](const std::string& excess) {
      return bad_input("{}:{}: {}", source, 1 + std::ranges::count(text.substr(0, at), '\n'), excess);
    };
    if (parts > max_toml_depth) {
      throw refusal(fmt::format("a key has more dotted parts than the limit of {}", max_toml_depth));
    }
    if (brackets > max_toml_depth) {
      throw refusal(fmt::format("the nesting is deeper than the limit of {} levels", max_toml_depth));
    }
    if (items > max_toml_items) {
      throw refusal(
          fmt::format("there are more keys and values than the limit of {}", format_count(max_toml_items)));
    }
  }
}

Setting::Value value_of(const toml::node& node) {
  if (const auto* flag = node.as_boolean()) {
    return flag->get();
  }
  if (const auto* integer = node.as_integer()) {
    return integer->get();
  }
  if (const auto* real = node.as_floating_point()) {
    return real->get();
  }
  if (const auto* text = node.as_string()) {
    return text->get();
  }
  const toml::array* list = node.as_array();
  if (list == nullptr) {
    return Setting::Other{};
  }
  if (list->is_homogeneous(toml::node_type::string)) {
    std::vector<std::string> texts;
    for (const toml::node& item : *list) {
      texts.push_back(item.value_or(std::string()));
    }
    return texts;
  }
  std::vector<double> numbers;
  for (const toml::node& item : *list) {
    if (!item.is_number()) {
      return Setting::Other{};
    }
    numbers.push_back(item.value_or(0.0));
  }
  return numbers;
}

// As toml++ prints it. That library measures a list first, which is undefined for a number below 0.1.
std::string printed(const toml::node& node) {
  if (const toml::array* list = node.as_array()) {
    std::vector<std::string> items;
    for (const toml::node& item : *list) {
      items.push_back(printed(item));
    }
    return items.empty() ? "[]" : fmt::format("[ {} ]", fmt::join(items, ", "));
  }
  std::ostringstream text;
  node.visit([&](const auto& value) { text << value; });
  return text.str();
}

std::string text_of(const toml::node& node) {
  if (const auto* text = node.as_string()) {
    return '"' + text->get() + '"';
  }
  if (const auto* real = node.as_floating_point()) {
    return fmt::format("{}", real->get());
  }
  return printed(node);
}

Setting setting_of(const toml::node& node, const std::string& origin) {
  if (node.is_table() || node.is_array_of_tables()) {
    return Setting::table(origin);
  }
  return {.value = value_of(node), .text = text_of(node), .origin = origin};
}

// `source` is a file's name if `numbered`, and otherwise the complete origin.
void flatten(Settings& settings, const std::string& key, const toml::node& node, const std::string& source,
             bool numbered) {
  const std::string origin = numbered ? fmt::format("{}:{}", source, node.source().begin.line) : source;
  if (key.size() > max_toml_key_bytes) {
    throw bad_input("{}: the key {:.40}... is longer than the limit of {} bytes", origin, key,
                    max_toml_key_bytes);
  }
  // A quoted name may have dots, as in "train.steps". It means the dotted key, which TOML cannot check.
  if (const auto earlier = settings.find(key);
      numbered && earlier != settings.end() && !(earlier->second.is_table() && node.is_table())) {
    throw bad_input("{}: {} is also set at {}; remove one", origin, key, earlier->second.origin);
  }
  settings[key] = setting_of(node, origin);
  for (size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
    settings.try_emplace(key.substr(0, dot), Setting::table(origin));
  }
  if (const toml::table* table = node.as_table()) {
    for (const auto& [name, child] : *table) {
      flatten(settings, fmt::format("{}.{}", key, name.str()), child, source, numbered);
    }
  } else if (node.is_array_of_tables()) {
    int index = 0;
    for (const toml::node& child : *node.as_array()) {
      flatten(settings, fmt::format("{}.{}", key, ++index), child, source, numbered);
    }
  }
}

std::string as_toml_string(const std::string& text) {
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

toml::table parse_value(const std::string& text, const std::string& origin) {
  check_toml_limits(text, origin);
  try {
    toml::table parsed = toml::parse("value = " + text);
    const toml::node_view value = parsed["value"];
    if (!value.is_date() && !value.is_time() && !value.is_date_time()) {
      return parsed;
    }
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): a bare word is a string.
  }
  return toml::table{{"value", text}};
}

// toml++ names only the character that it did not expect.
std::string describe_parse_error(const toml::parse_error& error, const std::string& text) {
  std::istringstream lines(text);
  std::string line;
  for (auto number = error.source().begin.line; number > 0; --number) {
    std::getline(lines, line);
  }
  const std::string values = line.substr(0, line.find_first_of("#\"'")).erase(0, line.find('='));
  for (const std::string& word : split_at(values, "=[],")) {
    if (word.find_first_not_of("0123456789+-.eE") != std::string::npos || !has_bare_point(word)) {
      continue;
    }
    return fmt::format(
        "a number needs a digit on each side of its point, which {:.40} lacks; write it like 0.02 or 2.0",
        word);
  }
  return std::string(error.description());
}

}  // namespace

Settings read_toml(const std::filesystem::path& file) { return parse_toml(read_text_file(file), file); }

Settings parse_toml(const std::string& text, const std::filesystem::path& file) {
  check_toml_limits(text, file.string());
  try {
    Settings settings;
    for (const auto& [name, node] : toml::parse(text)) {
      flatten(settings, std::string(name.str()), node, file.string(), true);
    }
    return settings;
  } catch (const toml::parse_error& error) {
    throw bad_input("{}:{}: this is not valid TOML: {}", file.string(), error.source().begin.line,
                    describe_parse_error(error, text));
  }
}

std::string toml_text(const Setting::Value& value) {
  return std::visit(
      []<class Value>(const Value& each) -> std::string {
        if constexpr (std::is_same_v<Value, std::string>) {
          return as_toml_string(each);
        } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
          return fmt::format("[{}]", fmt::join(each | std::views::transform(as_toml_string), ", "));
        } else if constexpr (std::is_empty_v<Value>) {
          return "{}";
        } else {
          return fmt::to_string(each);
        }
      },
      value);
}

std::string toml_text(const Settings& settings) {
  // By table, so that each one's keys come before the tables inside it, and a list's tables in their order.
  std::map<std::pair<std::string, int64_t>, std::string> tables;
  const auto sort_key_of = [](const std::string& table) {
    const size_t dot = table.rfind('.');
    const auto index = parse_integer(table.substr(dot + 1));
    return index ? std::pair(table.substr(0, dot), *index) : std::pair(table, int64_t{0});
  };
  for (const auto& [key, setting] : settings) {
    const size_t dot = key.rfind('.');
    if (setting.is_table()) {
      if (!settings.contains(key + ".1")) {
        tables[sort_key_of(key)];
      }
    } else if (dot != std::string::npos) {
      tables[sort_key_of(key.substr(0, dot))] +=
          fmt::format("{} = {}\n", key.substr(dot + 1), toml_text(setting.value));
    }
  }
  std::string text;
  for (const auto& [sort_key, lines] : tables) {
    text += sort_key.second > 0 ? fmt::format("\n[[{}]]\n", sort_key.first)
                                : fmt::format("\n[{}]\n", sort_key.first);
    text += lines;
  }
  return text;
}

Setting parse_setting(const std::string& text, const std::string& origin) {
  return setting_of(*parse_value(text, origin).get("value"), origin);
}

std::string apply_assignment(Settings& settings, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    throw bad_input("--set {} has no value; write it like --set train.steps=100", assignment);
  }
  std::string key = assignment.substr(0, equals);
  std::erase(key, ' ');
  std::erase_if(settings, [&](const auto& entry) { return entry.first.starts_with(key + "."); });
  flatten(settings, key, *parse_value(assignment.substr(equals + 1), "--set").get("value"), "--set", false);
  return key;
}

}  // namespace braid::config
