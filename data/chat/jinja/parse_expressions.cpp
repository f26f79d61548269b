// One function for each level of Jinja's precedence, from the tightest to the loosest.
#include <algorithm>
#include <charconv>

#include "data/chat/jinja/syntax.h"
#include "support/text.h"

namespace braid::data::text::jinja {
namespace {

/// A chain such as a + b + c grows the tree without nesting in the source.
constexpr int max_height = 200;

Expression literal(Value value) { return {.value = std::move(value)}; }

void attach(const Lexer& lexer, Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > max_height) {
    throw template_error(lexer.peek().line,
                         fmt::format("an expression chains more than {} operations", max_height));
  }
  parent.operands.push_back(std::move(operand));
}

template <class... Operands>
Expression node(const Lexer& lexer, Expression::Kind kind, std::string_view name, Operands... operands) {
  Expression result{.kind = kind, .name = std::string(name)};
  (attach(lexer, result, std::move(operands)), ...);
  return result;
}

template <class ParseItem>
void parse_until(Lexer& lexer, std::string_view closer, ParseItem parse_item) {
  while (!lexer.accept(closer)) {
    parse_item();
    // NumPy writes an array of dicts without commas.
    const bool is_numpys = closer == "]" && lexer.sees("{");
    if (!is_numpys && !lexer.sees(closer) && !lexer.accept(",")) {
      throw lexer.unexpected(closer);
    }
  }
}

void parse_arguments(Lexer& lexer, Expression& call) {
  if (!lexer.accept("(")) {
    return;
  }
  parse_until(lexer, ")", [&] {
    if (lexer.accept("**")) {
      return attach(lexer, call, node(lexer, Expression::Kind::named, "**", parse_expression(lexer)));
    }
    if (!lexer.sees("=", 1)) {
      return attach(lexer, call, parse_expression(lexer));
    }
    const std::string name = lexer.expect_name();
    lexer.take();
    attach(lexer, call, node(lexer, Expression::Kind::named, name, parse_expression(lexer)));
  });
}

Expression parse_number(Lexer& lexer) {
  const std::string& digits = lexer.peek().text;
  const std::optional<int64_t> whole = parse_integer(digits);
  double real = 0;
  if (!whole && (digits.find_first_of(".e") == std::string::npos ||
                 std::from_chars(digits.data(), digits.data() + digits.size(), real).ec != std::errc{})) {
    throw lexer.unexpected("a number that fits in 64 bits");
  }
  lexer.take();
  return literal(whole ? Value::integer(*whole) : Value::real(real));
}

Expression parse_name(Lexer& lexer) {
  const std::string name = lexer.take().text;
  if (name == "true" || name == "True") {
    return literal(Value::boolean(true));
  }
  if (name == "false" || name == "False") {
    return literal(Value::boolean(false));
  }
  if (name == "none" || name == "None") {
    return literal(Value::none());
  }
  Expression result =
      node(lexer, lexer.sees("(") ? Expression::Kind::function : Expression::Kind::variable, name);
  parse_arguments(lexer, result);
  return result;
}

Expression parse_primary(Lexer& lexer) {
  if (lexer.peek().kind == Lexeme::Kind::name) {
    return parse_name(lexer);
  }
  if (lexer.peek().kind == Lexeme::Kind::number) {
    return parse_number(lexer);
  }
  if (lexer.peek().kind == Lexeme::Kind::string) {
    std::string text;
    while (lexer.peek().kind == Lexeme::Kind::string) {
      text += lexer.take().text;
    }
    return literal(Value::string(text));
  }
  Expression result{.kind = Expression::Kind::list};
  if (lexer.accept("(")) {
    if (!lexer.sees(")")) {
      result = parse_expressions(lexer);
    }
    lexer.expect(")");
  } else if (lexer.accept("[")) {
    parse_until(lexer, "]", [&] { attach(lexer, result, parse_expression(lexer)); });
  } else if (lexer.accept("{")) {
    result.kind = Expression::Kind::dict;
    parse_until(lexer, "}", [&] {
      attach(lexer, result, parse_expression(lexer));
      lexer.expect(":");
      attach(lexer, result, parse_expression(lexer));
    });
  } else {
    throw lexer.unexpected("a value");
  }
  return result;
}

Expression parse_subscript(Lexer& lexer, Expression subject) {
  const auto parse_bound = [&] {
    return lexer.sees(":") || lexer.sees("]") ? Expression{} : parse_expression(lexer);
  };
  Expression result = node(lexer, Expression::Kind::item, "", std::move(subject), parse_bound());
  if (lexer.accept(":")) {
    result.kind = Expression::Kind::slice;
    attach(lexer, result, parse_bound());
    attach(lexer, result, lexer.accept(":") ? parse_bound() : Expression{});
  }
  lexer.expect("]");
  return result;
}

Expression parse_postfixed(Lexer& lexer) {
  Expression result = parse_primary(lexer);
  while (lexer.sees(".") || lexer.sees("[")) {
    if (lexer.take().text == "[") {
      result = parse_subscript(lexer, std::move(result));
    } else if (lexer.peek().kind == Lexeme::Kind::number) {
      result = node(lexer, Expression::Kind::item, "", std::move(result), parse_number(lexer));
    } else if (lexer.sees("(", 1)) {
      result = node(lexer, Expression::Kind::method, lexer.expect_name(), std::move(result));
      parse_arguments(lexer, result);
    } else {
      result = node(lexer, Expression::Kind::item, "", std::move(result),
                    literal(Value::string(lexer.expect_name())));
    }
  }
  return result;
}

Expression parse_signed(Lexer& lexer) {
  if (!lexer.sees("-") && !lexer.sees("+")) {
    return parse_postfixed(lexer);
  }
  const Lexer::Level level(lexer);
  const std::string sign = lexer.take().text;
  return node(lexer, Expression::Kind::binary, sign, literal(Value::integer(0)), parse_signed(lexer));
}

// As in `x is divisibleby 3`.
bool sees_bare_argument(const Lexer& lexer) {
  if (lexer.peek().kind == Lexeme::Kind::symbol) {
    return lexer.sees("[") || lexer.sees("{");
  }
  return !lexer.sees("and") && !lexer.sees("or") && !lexer.sees("else") && !lexer.sees("if");
}

Expression parse_filtered(Lexer& lexer) {
  Expression result = parse_signed(lexer);
  while (lexer.sees("|") || lexer.sees("is")) {
    const bool is_test = lexer.take().text == "is";
    const bool is_negated = is_test && lexer.accept("not");
    result = node(lexer, is_test ? Expression::Kind::test : Expression::Kind::filter, lexer.expect_name(),
                  std::move(result));
    if (is_test && sees_bare_argument(lexer)) {
      attach(lexer, result, parse_postfixed(lexer));
    } else {
      parse_arguments(lexer, result);
    }
    if (is_negated) {
      result = node(lexer, Expression::Kind::negation, "", std::move(result));
    }
  }
  return result;
}

Expression parse_chain(Lexer& lexer, std::initializer_list<std::string_view> symbols,
                       Expression (*parse_operand)(Lexer&)) {
  Expression result = parse_operand(lexer);
  while (std::ranges::any_of(symbols, [&](std::string_view symbol) { return lexer.sees(symbol); })) {
    const std::string symbol = lexer.take().text;
    result = node(lexer, Expression::Kind::binary, symbol, std::move(result), parse_operand(lexer));
  }
  return result;
}

Expression parse_product(Lexer& lexer) {
  return parse_chain(lexer, {"*", "/", "//", "%", "**"}, parse_filtered);
}
Expression parse_concatenation(Lexer& lexer) { return parse_chain(lexer, {"~"}, parse_product); }
Expression parse_sum(Lexer& lexer) { return parse_chain(lexer, {"+", "-"}, parse_concatenation); }

std::string_view take_comparison(Lexer& lexer) {
  for (const std::string_view symbol : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
    if (lexer.accept(symbol)) {
      return symbol;
    }
  }
  return lexer.sees("in", 1) && lexer.accept("not") && lexer.accept("in") ? "not in" : "";
}

Expression parse_comparison(Lexer& lexer) {
  Expression left = parse_sum(lexer);
  std::string_view symbol = take_comparison(lexer);
  if (symbol.empty()) {
    return left;
  }
  Expression result = node(lexer, Expression::Kind::comparison, "", std::move(left));
  for (; !symbol.empty(); symbol = take_comparison(lexer)) {
    attach(lexer, result, node(lexer, Expression::Kind::named, symbol, parse_sum(lexer)));
  }
  return result;
}

Expression parse_negation(Lexer& lexer) {
  const Lexer::Level level(lexer);
  return lexer.accept("not") ? node(lexer, Expression::Kind::negation, "", parse_negation(lexer))
                             : parse_comparison(lexer);
}

Expression parse_conjunction(Lexer& lexer) { return parse_chain(lexer, {"and"}, parse_negation); }

}  // namespace

Expression parse_unconditional(Lexer& lexer) { return parse_chain(lexer, {"or"}, parse_conjunction); }

Expression parse_expression(Lexer& lexer) {
  Expression result = parse_unconditional(lexer);
  while (lexer.accept("if")) {
    const Lexer::Level level(lexer);
    result = node(lexer, Expression::Kind::conditional, "", parse_unconditional(lexer), std::move(result));
    attach(lexer, result, lexer.accept("else") ? parse_expression(lexer) : Expression{});
  }
  return result;
}

Expression parse_expressions(Lexer& lexer) {
  Expression first = parse_expression(lexer);
  if (!lexer.sees(",")) {
    return first;
  }
  Expression list = node(lexer, Expression::Kind::list, "", std::move(first));
  while (lexer.accept(",") && !lexer.sees(")")) {
    attach(lexer, list, parse_expression(lexer));
  }
  return list;
}

}  // namespace braid::data::text::jinja
