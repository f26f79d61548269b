// The syntax tree of a Jinja template, and its parser.
#pragma once

#include "data/chat/jinja/lexer.h"
#include "data/chat/jinja/value.h"

namespace braid::data::text::jinja {

struct Expression {
  /// With what `operands` holds.
  enum class Kind {
    literal,
    variable,
    list,         ///< The items. A tuple is one too.
    dict,         ///< Keys and values in turn.
    item,         ///< The subject and the key, for both `a.b` and `a[b]`.
    slice,        ///< The subject, start, stop and step.
    negation,     ///< What follows `not`.
    binary,       ///< Left and right.
    comparison,   ///< The first of a chain, then each of the others, named by its operator.
    conditional,  ///< The condition, then each branch.
    function,     ///< The arguments.
    method,       ///< The subject, then the arguments. So too for the two below.
    filter,
    test,
    named,  ///< The value of a named argument, or under the name `**` a dict of them.
  };

  Kind kind = Kind::literal;
  std::string name;  ///< Or the operator.
  Value value;
  std::vector<Expression> operands;
  int height = 0;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  /// With what `expressions` and `blocks` hold.
  enum class Kind {
    output,      ///< What to write. Plain text is a literal.
    condition,   ///< A block for each condition. That of `else` is true.
    loop,        ///< What it goes over, and perhaps a condition; the body, and that of `else`.
    assignment,  ///< A value, or else a block to capture.
    macro,       ///< A default for each parameter; the body.
    generation,  ///< The body.
    loop_break,
    loop_continue,
  };

  Kind kind = Kind::output;
  int line = 0;
  std::string name;                  ///< Of a macro, or of the namespace that is assigned to.
  std::vector<std::string> targets;  ///< What is assigned, or the parameters.
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

/// Valid UTF-8. Filters, tests and functions are looked up only when they run.
Block parse_template(std::string_view source);

Expression parse_expression(Lexer& lexer);
/// Stops before an `if`, which in a loop's head is the loop's own.
Expression parse_unconditional(Lexer& lexer);
/// One expression, or several with commas between them as a list.
Expression parse_expressions(Lexer& lexer);

}  // namespace braid::data::text::jinja
