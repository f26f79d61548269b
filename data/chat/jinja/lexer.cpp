#include "data/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "data/chat/jinja/value.h"
#include "data/tokenizers/characters/utf8.h"

namespace braid::data::text::jinja {
namespace {

constexpr int max_nesting = 64;

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_in_name(char32_t c) { return is_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z'); }

// Every line ending becomes \n, and the last is dropped.
std::string with_plain_line_ends(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) {
      text += source[at] == '\r' ? '\n' : source[at];
    }
  }
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

class Scanner {
 public:
  explicit Scanner(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> scan() {
    while (!rest_.empty()) {
      scan_text();
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (!rest_.empty()) {
        scan_tag();
      }
    }
    add(Lexeme::Kind::end, "");
    return std::move(lexemes_);
  }

 private:
  void add(Lexeme::Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) {
      is_at_line_start_ = taken.ends_with('\n');
    }
    return taken;
  }

  size_t size_of_run(bool (*belongs)(char32_t), size_t from = 0) const {
    return rest_.size() - trim_start(rest_.substr(from), belongs).size();
  }

  char at(size_t index) const { return index < rest_.size() ? rest_[index] : '\0'; }

  bool opens_tag(size_t index) const {
    return at(index) == '{' && (at(index + 1) == '{' || at(index + 1) == '%' || at(index + 1) == '#');
  }

  void scan_text() {
    size_t size = 0;
    while (size < rest_.size() && !opens_tag(size)) {
      ++size;
    }
    const bool starts_line = is_at_line_start_;
    std::string_view text = take(size);
    if (at(2) == '-') {
      text = trim_end(text, is_python_space);
    } else if (!rest_.empty() && at(1) != '{' && at(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool is_indent = trim_start(text.substr(last_line), is_python_space).empty();
      if (is_indent && (last_line > 0 || starts_line)) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) {
      add(Lexeme::Kind::text, text);
    }
  }

  // `sign` is what stands before the closing bracket.
  void strip_after_tag(char sign, bool is_block) {
    if (sign == '-') {
      take(size_of_run(is_python_space));
    }
    if (sign != '-' && sign != '+' && is_block && at(0) == '\n') {
      take(1);
    }
  }

  void skip_comment() {
    take(at(2) == '-' || at(2) == '+' ? 3 : 2);
    const size_t end = rest_.find("#}");
    if (end == std::string_view::npos) {
      throw template_error(line_, "a comment is not closed");
    }
    const char sign = end > 0 ? rest_[end - 1] : ' ';
    take(end + 2);
    strip_after_tag(sign, true);
  }

  void scan_tag() {
    const bool is_block = at(1) == '%';
    const std::string_view closer = is_block ? "%}" : "}}";
    add(Lexeme::Kind::symbol, take(2));
    if (at(0) == '-' || at(0) == '+') {
      take(1);
    }
    const int first_line = line_;
    for (int braces = 0;;) {
      take(size_of_run(is_python_space));
      if (rest_.empty()) {
        throw template_error(first_line, fmt::format("a tag lacks its {}", closer));
      }
      const char sign = at(0);
      const size_t signs = sign == '-' || (sign == '+' && is_block) ? 1 : 0;
      if (braces == 0 && rest_.substr(signs).starts_with(closer)) {
        add(Lexeme::Kind::symbol, take(signs + 2).substr(signs));
        return strip_after_tag(sign, is_block);
      }
      braces += sign == '{' ? 1 : sign == '}' ? -1 : 0;
      scan_lexeme();
    }
  }

  void scan_lexeme() {
    if (at(0) == '"' || at(0) == '\'') {
      return scan_string();
    }
    if (is_digit(at(0))) {
      size_t size = size_of_run(is_digit);
      const bool is_index = lexemes_.back().kind == Lexeme::Kind::symbol && lexemes_.back().text == ".";
      if (at(size) == '.' && is_digit(at(size + 1)) && !is_index) {
        size = size_of_run(is_digit, size + 1);
      }
      const size_t exponent = size + (at(size + 1) == '-' || at(size + 1) == '+' ? 2 : 1);
      if (at(size) == 'e' && is_digit(at(exponent))) {
        size = size_of_run(is_digit, exponent);
      }
      return add(Lexeme::Kind::number, take(size));
    }
    if (const size_t size = size_of_run(is_in_name); size > 0) {
      return add(Lexeme::Kind::name, take(size));
    }
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(symbol)) {
        return add(Lexeme::Kind::symbol, take(2));
      }
    }
    add(Lexeme::Kind::symbol, take(character_size(at(0))));
  }

  void scan_string() {
    const char quote = take(1)[0];
    const int first_line = line_;
    std::string text;
    while (at(0) != quote) {
      if (rest_.empty()) {
        throw template_error(first_line, "a string is not closed");
      }
      if (at(0) == '\\') {
        scan_escape(text);
      } else {
        text += take(1);
      }
    }
    take(1);
    add(Lexeme::Kind::string, text);
  }

  void scan_escape(std::string& text) {
    constexpr std::string_view letters = "\\'\"abfnrtv";
    constexpr std::string_view meanings = "\\'\"\a\b\f\n\r\t\v";
    take(1);
    const char letter = at(0);
    if (const size_t index = letters.find(letter); index != std::string_view::npos) {
      take(1);
      text += meanings[index];
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      take(1);
      append_character(text, scan_code(letter == 'x' ? 2 : letter == 'u' ? 4 : 8));
    } else if (letter == 'N' || is_digit(letter)) {
      throw template_error(line_, fmt::format("the escape \\{} is not supported", letter));
    } else if (letter == '\n') {
      take(1);
    } else {
      text += '\\';
    }
  }

  char32_t scan_code(size_t size) {
    const std::string_view digits = take(size);
    const char* end = digits.data() + digits.size();
    uint32_t code = 0;
    if (digits.size() < size || std::from_chars(digits.begin(), end, code, 16).ptr != end ||
        code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      throw template_error(line_, fmt::format("the escape's digits {} name no character", excerpt(digits)));
    }
    return code;
  }

  std::string_view rest_;
  int line_ = 1;
  bool is_at_line_start_ = true;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

Lexer::Level::Level(Lexer& lexer) : lexer_(lexer) {
  if (lexer.depth_ == max_nesting) {
    throw template_error(lexer.peek().line, fmt::format("it nests more than {} deep", max_nesting));
  }
  ++lexer.depth_;
}

Lexer::Lexer(std::string_view source) : lexemes_(Scanner(with_plain_line_ends(source)).scan()) {}

const Lexeme& Lexer::peek(size_t ahead) const {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}
const Lexeme& Lexer::take() { return lexemes_[std::min(next_++, lexemes_.size() - 1)]; }

bool Lexer::sees(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::name || lexeme.kind == Lexeme::Kind::symbol) && lexeme.text == word;
}

bool Lexer::accept(std::string_view word) {
  if (!sees(word)) {
    return false;
  }
  take();
  return true;
}

void Lexer::expect(std::string_view word) {
  if (!accept(word)) {
    throw unexpected(word);
  }
}

std::string Lexer::expect_name() {
  if (peek().kind != Lexeme::Kind::name) {
    throw unexpected("a name");
  }
  return take().text;
}

Error Lexer::unexpected(std::string_view wanted) const {
  const std::string found = peek().kind == Lexeme::Kind::end ? "the end" : excerpt(peek().text);
  return template_error(peek().line, fmt::format("found {} where {} should be", found, wanted));
}

Error template_error(int line, std::string_view message) {
  return bad_input("line {}: {}; change the template, or use \"chatml\"", line, message);
}

}  // namespace braid::data::text::jinja
