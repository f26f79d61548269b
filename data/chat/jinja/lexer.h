// Splits a Jinja template into lexemes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace braid::data::text::jinja {

struct Lexeme {
  /// The tags' own brackets, such as "{%", are symbols.
  enum class Kind { text, name, number, string, symbol, end };

  Kind kind;
  std::string text;  ///< A string's has no quotes or escapes.
  int line;
};

/// Reads a template's lexemes in order. It strips white space as `trim_blocks` and `lstrip_blocks` do.
class Lexer {
 public:
  /// A level of nesting, for as long as it lives. Too many are bad input.
  class Level {
   public:
    explicit Level(Lexer& lexer);
    Level(const Level&) = delete;
    ~Level() { --lexer_.depth_; }

   private:
    Lexer& lexer_;
  };

  explicit Lexer(std::string_view source);

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& take();
  /// Whether that name or symbol is next.
  bool sees(std::string_view word, size_t ahead = 0) const;
  /// Takes it if so.
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string expect_name();

  /// Says what is next, and on which line.
  Error unexpected(std::string_view wanted) const;

 private:
  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int depth_ = 0;
};

/// "line 3: " before `message`, and the advice after it.
Error template_error(int line, std::string_view message);

}  // namespace braid::data::text::jinja
