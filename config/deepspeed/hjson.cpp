#include "config/deepspeed/hjson.h"

#include <fmt/ranges.h>

#include <array>
#include <charconv>
#include <cmath>

#include "support/text.h"

namespace braid::config::deepspeed {
namespace {

constexpr int max_nesting = 64;

// Including the forms that come from pasting out of a web page or a word processor.
constexpr std::array spaces = {" ", "\t", "\u00A0", "\u200B", "\u202F", "\u3000", "\uFEFF"};
constexpr std::array<std::pair<const char*, const char*>, 5> quotes = {
    {{"'''", "'''"}, {"\"", "\""}, {"'", "'"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}}};

std::optional<Setting::Value> literal(const std::string& word) {
  if (word == "true" || word == "false") {
    return word == "true";
  }
  if (word == "null") {
    return Setting::Other{};
  }
  if (const auto integer = parse_integer(word)) {
    return *integer;
  }
  if (const auto real = number_in(word)) {
    return *real;
  }
  return std::nullopt;
}

class Parser {
 public:
  Parser(std::string_view text, std::string source) : rest_(text), source_(std::move(source)) {}

  Settings parse() && {
    skip_blanks();
    if (rest_.empty()) {
      throw bad_input("{} is empty, but a DeepSpeed config is a JSON object", source_);
    }
    if (rest_.starts_with('[')) {
      throw syntax_error("this is a list, but a DeepSpeed config is a JSON object");
    }
    const int opened = line_;
    read_members("", take("{") ? std::optional(opened) : std::nullopt, 0);
    skip_blanks();
    if (!rest_.empty()) {
      throw syntax_error(fmt::format("{} comes after the closing brace", next_words()));
    }
    return std::move(settings_);
  }

 private:
  Error syntax_error(const std::string& what) const { return bad_input("{}:{}: {}", source_, line_, what); }

  std::string next_words() const {
    constexpr size_t max_shown = 30;
    return rest_.empty() ? "the end of the file"
                         : fmt::format("{:?}", rest_.substr(0, std::min(rest_.find('\n'), max_shown)));
  }

  void advance(size_t bytes) {
    const std::string_view passed = rest_.substr(0, bytes);
    line_ += static_cast<int>(std::ranges::count(passed, '\n'));
    rest_.remove_prefix(passed.size());
  }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) {
      return false;
    }
    advance(word.size());
    return true;
  }

  void skip_blanks() {
    while (true) {
      if (rest_.starts_with('#') || rest_.starts_with("//")) {
        advance(rest_.find('\n'));
      } else if (rest_.starts_with("/*")) {
        const size_t end = rest_.find("*/", 2);
        if (end == std::string_view::npos) {
          throw syntax_error("this comment has no */ to close it");
        }
        advance(end + 2);
      } else if (!take("\n") &&
                 std::ranges::none_of(spaces, [&](const char* space) { return take(space); })) {
        return;
      }
    }
  }

  // True at the end of a list or an object, which was opened on that line.
  bool closes(char closer, std::optional<int> opened) {
    skip_blanks();
    if (!opened) {
      return rest_.empty();
    }
    if (rest_.empty()) {
      throw bad_input("{}:{}: what opens here has no {} to close it", source_, *opened, closer);
    }
    return take(std::string_view(&closer, 1));
  }

  void read_members(const std::string& prefix, std::optional<int> opened, int depth) {
    for (; !closes('}', opened); skip_blanks(), take(",")) {
      const std::string origin = fmt::format("{}:{}", source_, line_);
      const std::string key = prefix + read_key();
      if (const auto earlier = settings_.find(key); earlier != settings_.end()) {
        throw bad_input("{}: duplicate key {}, which {} has given already; remove one of the two", origin,
                        key, earlier->second.origin);
      }
      Setting setting = read_value(key, depth);
      setting.origin = origin;
      settings_[key] = std::move(setting);
    }
  }

  std::string read_key() {
    std::optional<std::string> name = read_quoted();
    if (!name) {
      name = rest_.substr(0, rest_.find_first_of(" \t\n:,{}[]"));
      if (name->empty()) {
        throw syntax_error(fmt::format("a key should come here, and not {}", next_words()));
      }
      advance(name->size());
    }
    skip_blanks();
    if (!take(":")) {
      throw syntax_error(fmt::format("a colon should follow the key {:?}, and not {}", *name, next_words()));
    }
    // To DeepSpeed, a dot in a key is an ordinary character.
    return name->empty() || name->find('.') != std::string::npos ? fmt::format("{:?}", *name) : *name;
  }

  Setting read_value(const std::string& key, int depth) {
    if (depth > max_nesting) {
      throw syntax_error(fmt::format("the nesting is over {} deep", max_nesting));
    }
    skip_blanks();
    const int opened = line_;
    if (rest_.starts_with("${") || rest_.starts_with("{{")) {
      throw syntax_error(fmt::format("{} is {}, a placeholder of an unfilled template; put its value there",
                                     key, next_words()));
    }
    if (take("{")) {
      read_members(key + ".", opened, depth + 1);
      return {Setting::Table{}, "a section"};
    }
    if (take("[")) {
      return read_list(key, opened, depth + 1);
    }
    if (const auto text = read_quoted()) {
      return {*text, fmt::format("{:?}", *text)};
    }
    return read_bare(key);
  }

  Setting read_list(const std::string& key, int opened, int depth) {
    std::vector<double> numbers;
    std::vector<std::string> texts;
    for (; !closes(']', opened); skip_blanks(), take(",")) {
      const Setting item = read_value(fmt::format("{}.{}", key, texts.size() + 1), depth);
      texts.push_back(item.text);
      const auto* word = std::get_if<std::string>(&item.value);
      if (const auto number = word != nullptr ? number_in(*word) : item.number()) {
        numbers.push_back(*number);
      }
    }
    return {numbers.size() == texts.size() ? Setting::Value(numbers) : Setting::Value(texts),
            fmt::format("[{}]", fmt::join(texts, ", "))};
  }

  // A number or a keyword ends at a delimiter. Any other word takes the rest of its line.
  Setting read_bare(const std::string& key) {
    const std::string_view line = rest_.substr(0, rest_.find('\n'));
    const size_t end = std::min(line.find_first_of(",]}#/ \t\xC2\xE2"), line.size());
    const std::string word(line.substr(0, end));
    if (word.empty() && (line.empty() || std::string_view(",]}").find(line[0]) != std::string_view::npos)) {
      throw syntax_error(fmt::format("{} should have a value, and not {}", key, next_words()));
    }
    if (const auto value = literal(word); value && ends_value(line.substr(end))) {
      advance(end);
      return {*value, word};
    }
    const std::string text = trimmed(line);
    // Alone on its line, Python's True is a word to Hjson too.
    if ((word == "True" || word == "False") && text.size() > word.size() + 1 &&
        ends_value(line.substr(end))) {
      advance(end);
      return {word, word};
    }
    if (text.find("\":") != std::string::npos || text.ends_with('}')) {
      throw syntax_error(fmt::format("{} is {}, which is no number, true, false or null; put text in quotes",
                                     key, next_words()));
    }
    advance(line.size());
    return {text, fmt::format("{:?}", text)};
  }

  bool ends_value(std::string_view after) const {
    Parser ahead(after, source_);
    while (std::ranges::any_of(spaces, [&](const char* space) { return ahead.take(space); })) {
    }
    const auto follows = [&](const char* word) { return ahead.rest_.starts_with(word); };
    return ahead.rest_.empty() || std::ranges::any_of(std::array{",", "]", "}", "#", "//", "/*"}, follows);
  }

  std::optional<std::string> read_quoted() {
    const auto* quote = std::ranges::find_if(quotes, [&](const auto& pair) { return take(pair.first); });
    if (quote == quotes.end()) {
      return std::nullopt;
    }
    const bool is_verbatim = quote == quotes.begin();
    std::string text;
    while (!take(quote->second)) {
      if (rest_.empty() || (rest_[0] == '\n' && !is_verbatim)) {
        throw syntax_error(fmt::format("a {} is missing at the end of this text", quote->second));
      }
      if (!is_verbatim && take("\\")) {
        text += read_escape();
      } else {
        text += rest_[0];
        advance(1);
      }
    }
    return text;
  }

  // No key or value that Braid acts on has a letter beyond ASCII, so those stay as they were written.
  std::string read_escape() {
    constexpr std::string_view letters = "\"'\\/bfnrt";
    constexpr std::string_view meanings = "\"'\\/\b\f\n\r\t";
    if (const size_t known = rest_.empty() ? std::string_view::npos : letters.find(rest_[0]);
        known != std::string_view::npos) {
      advance(1);
      return {meanings[known]};
    }
    const std::string escape(rest_.substr(0, 5));
    unsigned code = 0;
    if (escape.size() < 5 || escape[0] != 'u' ||
        std::from_chars(&escape[1], &escape[5], code, 16).ptr != &escape[5]) {
      throw syntax_error(R"(a backslash in text must be doubled, as \\)");
    }
    advance(escape.size());
    return code < 128 ? std::string(1, static_cast<char>(code)) : "\\" + escape;
  }

  std::string_view rest_;
  std::string source_;
  int line_ = 1;
  Settings settings_;
};

}  // namespace

std::optional<double> number_in(std::string_view text) {
  const std::string digits(text.substr(text.starts_with('+') ? 1 : 0));
  const char* end = digits.data() + digits.size();
  double value = 0;
  const auto [rest, error] = std::from_chars(digits.data(), end, value);
  return error == std::errc() && rest == end && !std::isnan(value) ? std::optional(value) : std::nullopt;
}

Settings parse_hjson(const std::string& text, const std::string& source) {
  return Parser(text, source).parse();
}

}  // namespace braid::config::deepspeed
