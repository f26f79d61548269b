#include <utility>

#include "data/chat/jinja/syntax.h"

namespace braid::data::text::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view source) : lexer_(source) {}

  Block parse() {
    Block block = parse_block();
    if (lexer_.accept("{%")) {
      throw lexer_.unexpected("a tag that opens a block");
    }
    return block;
  }

 private:
  // Up to the end, or to a tag that continues or closes a block.
  Block parse_block() {
    const Lexer::Level level(lexer_);
    Block block;
    while (lexer_.peek().kind != Lexeme::Kind::end && !sees_closing_tag()) {
      Statement& statement = block.emplace_back(Statement{.line = lexer_.peek().line});
      if (lexer_.accept("{{")) {
        statement.expressions.push_back(parse_expressions(lexer_));
        lexer_.expect("}}");
      } else if (lexer_.accept("{%")) {
        parse_tag(statement);
        lexer_.expect("%}");
      } else {
        statement.expressions.push_back({.value = Value::string(lexer_.take().text)});
      }
    }
    return block;
  }

  bool sees_closing_tag() const {
    return lexer_.sees("{%") &&
           (lexer_.peek(1).text.starts_with("end") || lexer_.sees("else", 1) || lexer_.sees("elif", 1));
  }

  // From the end of one tag to the name of the next on its level.
  void parse_body(Statement& statement) {
    lexer_.expect("%}");
    statement.blocks.push_back(parse_block());
    lexer_.accept("{%");
  }

  // A body whose output is taken, which `break` cannot leave.
  void parse_enclosed_body(Statement& statement, std::string_view closer) {
    const int loops = std::exchange(loops_, 0);
    parse_body(statement);
    loops_ = loops;
    lexer_.expect(closer);
  }

  void parse_tag(Statement& statement) {
    const std::string tag = lexer_.expect_name();
    if (tag == "if") {
      return parse_condition(statement);
    }
    if (tag == "for") {
      return parse_loop(statement);
    }
    if (tag == "set") {
      return parse_assignment(statement);
    }
    if (tag == "macro") {
      return parse_macro(statement);
    }
    if (tag == "generation") {
      statement.kind = Statement::Kind::generation;
      return parse_enclosed_body(statement, "endgeneration");
    }
    if (tag != "break" && tag != "continue") {
      throw template_error(statement.line, fmt::format("the tag {} is not supported", tag));
    }
    if (loops_ == 0) {
      throw template_error(statement.line, fmt::format("{} is outside a loop", tag));
    }
    statement.kind = tag == "break" ? Statement::Kind::loop_break : Statement::Kind::loop_continue;
  }

  void parse_condition(Statement& statement) {
    statement.kind = Statement::Kind::condition;
    do {
      statement.expressions.push_back(parse_expressions(lexer_));
      parse_body(statement);
    } while (lexer_.accept("elif"));
    if (lexer_.accept("else")) {
      statement.expressions.push_back({.value = Value::boolean(true)});
      parse_body(statement);
    }
    lexer_.expect("endif");
  }

  void parse_targets(Statement& statement) {
    const bool is_bracketed = lexer_.accept("(");
    do {
      statement.targets.push_back(lexer_.expect_name());
    } while (lexer_.accept(","));
    if (is_bracketed) {
      lexer_.expect(")");
    }
  }

  void parse_loop(Statement& statement) {
    statement.kind = Statement::Kind::loop;
    parse_targets(statement);
    lexer_.expect("in");
    statement.expressions.push_back(parse_unconditional(lexer_));
    if (lexer_.accept("if")) {
      statement.expressions.push_back(parse_expression(lexer_));
    }
    ++loops_;
    parse_body(statement);
    --loops_;
    if (lexer_.accept("else")) {
      parse_body(statement);
    }
    lexer_.expect("endfor");
  }

  void parse_assignment(Statement& statement) {
    statement.kind = Statement::Kind::assignment;
    if (lexer_.sees(".", 1)) {
      statement.name = lexer_.expect_name();
      lexer_.take();
      statement.targets.push_back(lexer_.expect_name());
    } else {
      parse_targets(statement);
    }
    if (!lexer_.accept("=")) {
      return parse_enclosed_body(statement, "endset");
    }
    statement.expressions.push_back(parse_expressions(lexer_));
  }

  void parse_macro(Statement& statement) {
    statement.kind = Statement::Kind::macro;
    statement.name = lexer_.expect_name();
    lexer_.expect("(");
    while (!lexer_.accept(")")) {
      statement.targets.push_back(lexer_.expect_name());
      statement.expressions.push_back(lexer_.accept("=") ? parse_expression(lexer_) : Expression{});
      if (!lexer_.sees(")")) {
        lexer_.expect(",");
      }
    }
    parse_enclosed_body(statement, "endmacro");
  }

  Lexer lexer_;
  int loops_ = 0;
};

}  // namespace

Block parse_template(std::string_view source) { return Parser(source).parse(); }

}  // namespace braid::data::text::jinja
