#include "data/chat/jinja/interpreter.h"

#include <algorithm>
#include <map>
#include <utility>

#include "data/chat/jinja/builtins.h"

namespace braid::data::text::jinja {
namespace {

constexpr int max_depth = 500;
/// A step is one operation, or handling data of one item's weight. The limit grows with the input.
constexpr size_t free_steps = 2'000'000;
constexpr size_t steps_per_weight = 16;

struct Scope {
  const Scope* outer = nullptr;
  std::map<std::string, Value, std::less<>> variables;

  Value look_up(const std::string& name) const {
    const auto found = variables.find(name);
    if (found != variables.end()) {
      return found->second;
    }
    return outer != nullptr ? outer->look_up(name) : Value::undefined(name);
  }
};

enum class Flow { onward, loop_break, loop_continue };

Value loop_variable(const List& items, int64_t index) {
  const int64_t size = std::ssize(items);
  return Value::dict({{"index0", Value::integer(index)},
                      {"index", Value::integer(index + 1)},
                      {"first", Value::boolean(index == 0)},
                      {"last", Value::boolean(index == size - 1)},
                      {"length", Value::integer(size)},
                      {"revindex", Value::integer(size - index)},
                      {"revindex0", Value::integer(size - index - 1)},
                      {"previtem", index > 0 ? items[index - 1] : Value()},
                      {"nextitem", index < size - 1 ? items[index + 1] : Value()}});
}

// From keys and values in turn.
Value dict_of(const List& values) {
  Members members;
  for (size_t i = 0; i < values.size(); i += 2) {
    members.emplace_back(values[i].as_string(), values[i + 1]);
  }
  return Value::dict(members);
}

class Interpreter {
 public:
  explicit Interpreter(const Members& variables) {
    for (const auto& [name, value] : variables) {
      globals_.variables[name] = value;
      max_steps_ += steps_per_weight * value.weight();
    }
  }

  Rendering render(const Block& program) {
    try {
      run(program, globals_);
    } catch (const Refusal& refusal) {
      throw bad_input("it refuses the conversation, saying {}; change the conversation",
                      in_quotes(refusal.what()));
    } catch (const Error& error) {
      if (steps_ > max_steps_) {
        throw TooManySteps(template_error(line_, error.what()));
      }
      throw template_error(line_, error.what());
    }
    return std::move(output_);
  }

 private:
  void spend(size_t weight) {
    steps_ += 1 + weight / item_weight;
    if (steps_ > max_steps_) {
      throw bad_input("it takes more than {} steps", max_steps_);
    }
  }

  Value paid(Value value) {
    spend(value.weight());
    return value;
  }

  // An error ends the rendering, so the depth need not be restored after one.
  template <class Work>
  auto deeper(Work work) {
    if (++depth_ > max_depth) {
      throw bad_input("its macros recurse too deeply");
    }
    auto result = work();
    --depth_;
    return result;
  }

  Flow run(const Block& block, Scope& scope) {
    for (const Statement& statement : block) {
      line_ = statement.line;
      spend(statement.name.size());
      const Flow flow = deeper([&] { return run(statement, scope); });
      if (flow != Flow::onward) {
        return flow;
      }
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement, Scope& scope) {
    using enum Statement::Kind;
    switch (statement.kind) {
      case output:
        write(evaluate(statement.expressions[0], scope));
        break;
      case condition:
        return run_condition(statement, scope);
      case loop:
        return run_loop(statement, scope);
      case assignment:
        run_assignment(statement, scope);
        break;
      case macro:
        define(statement, scope);
        break;
      case generation:
        run_generation(statement, scope);
        break;
      case loop_break:
        return Flow::loop_break;
      case loop_continue:
        return Flow::loop_continue;
    }
    return Flow::onward;
  }

  void write(const Value& value) {
    spend(value.weight());
    output_.append(value);
  }

  Flow run_condition(const Statement& statement, Scope& scope) {
    for (size_t i = 0; i < statement.blocks.size(); ++i) {
      if (evaluate(statement.expressions[i], scope).is_true()) {
        return run(statement.blocks[i], scope);
      }
    }
    return Flow::onward;
  }

  void assign(const std::vector<std::string>& targets, const Value& value, Scope& scope) {
    const List values = targets.size() == 1 ? List{value} : paid(value).elements();
    if (values.size() != targets.size()) {
      throw bad_input("{} names are given {} values", targets.size(), values.size());
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      spend(targets[i].size());
      scope.variables[targets[i]] = values[i];
    }
  }

  Flow run_loop(const Statement& statement, const Scope& scope) {
    List items = evaluate(statement.expressions[0], scope).elements();
    spend(items.size() * item_weight);
    if (statement.expressions.size() > 1) {
      std::erase_if(items, [&](const Value& item) {
        Scope inner{&scope};
        assign(statement.targets, item, inner);
        return !evaluate(statement.expressions[1], inner).is_true();
      });
    }
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      Scope inner{&scope, {{"loop", loop_variable(items, i)}}};
      spend(8 * item_weight);
      assign(statement.targets, items[i], inner);
      if (run(statement.blocks[0], inner) == Flow::loop_break) {
        break;
      }
    }
    Scope inner{&scope};
    return items.empty() && statement.blocks.size() > 1 ? run(statement.blocks[1], inner) : Flow::onward;
  }

  void run_assignment(const Statement& statement, Scope& scope) {
    const Value value = statement.blocks.empty() ? evaluate(statement.expressions[0], scope)
                                                 : capture(statement.blocks[0], {&scope});
    if (statement.name.empty()) {
      return assign(statement.targets, value, scope);
    }
    spend(statement.targets[0].size());
    scope.look_up(statement.name).set_member(statement.targets[0], value);
  }

  void define(const Statement& macro, const Scope& scope) {
    if (&scope != &globals_) {
      throw bad_input("a macro inside a loop or another macro is not supported");
    }
    macros_[macro.name] = &macro;
  }

  void run_generation(const Statement& statement, const Scope& scope) {
    const size_t begin = output_.text.size();
    Scope inner{&scope};
    run(statement.blocks[0], inner);
    output_.generated.push_back({begin, output_.text.size()});
  }

  Value capture(const Block& block, Scope scope) {
    Rendering outer = std::exchange(output_, {});
    run(block, scope);
    if (!output_.generated.empty()) {
      throw bad_input("a generation block inside a macro or a set is not supported");
    }
    return std::exchange(output_, std::move(outer)).value();
  }

  Value call_macro(const Statement& macro, const Arguments& arguments) {
    const std::vector<std::string_view> names(macro.targets.begin(), macro.targets.end());
    spend(names.size() * arguments.named.size());
    List values(names.size());
    arguments.match(names, values);
    Scope scope{&globals_};
    for (size_t i = 0; i < names.size(); ++i) {
      assign({macro.targets[i]}, values[i].is_defined() ? values[i] : evaluate(macro.expressions[i], scope),
             scope);
    }
    const int line = line_;
    Value result = capture(macro.blocks[0], std::move(scope));
    line_ = line;
    return result;
  }

  Arguments evaluate_all(std::span<const Expression> expressions, const Scope& scope) {
    Arguments arguments;
    for (const Expression& expression : expressions) {
      Value value = paid(evaluate(expression, scope));
      if (expression.kind == Expression::Kind::named && expression.name == "**") {
        for (const auto& [name, member] : value.as_members()) {
          arguments.named.emplace_back(name, member.part_of(value));
        }
      } else if (expression.kind == Expression::Kind::named) {
        arguments.named.emplace_back(expression.name, std::move(value));
      } else {
        arguments.positional.push_back(std::move(value));
      }
    }
    return arguments;
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    spend(expression.name.size());
    return deeper([&] { return compute(expression, scope); });
  }

  Value compute(const Expression& expression, const Scope& scope) {
    using enum Expression::Kind;
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case literal:
        return expression.value;
      case variable:
        return scope.look_up(expression.name);
      case named:
        return operand(0);
      case negation:
        return Value::boolean(!operand(0).is_true());
      case conditional:
        return operand(operand(0).is_true() ? 1 : 2);
      case binary: {
        const Value left = operand(0);
        if (expression.name == "and") {
          return left.is_true() ? operand(1) : left;
        }
        if (expression.name == "or") {
          return left.is_true() ? left : operand(1);
        }
        return paid(apply_operator(expression.name, paid(left), paid(operand(1))));
      }
      case comparison: {
        Value left = paid(operand(0));
        for (size_t i = 1; i < expression.operands.size(); ++i) {
          const Value right = paid(operand(i));
          if (!apply_operator(expression.operands[i].name, left, right).is_true()) {
            return Value::boolean(false);
          }
          left = right;
        }
        return Value::boolean(true);
      }
      case item: {
        const Value subject = operand(0);
        return item_of(subject.is_string() ? paid(subject) : subject, paid(operand(1)));
      }
      case method:
      case filter:
      case test:
        return apply(expression, operand(0), scope);
      default:
        return paid(build(expression, evaluate_all(expression.operands, scope)));
    }
  }

  Value apply(const Expression& expression, const Value& subject, const Scope& scope) {
    const std::string& name = expression.name;
    const Arguments arguments = evaluate_all(std::span(expression.operands).subspan(1), scope);
    // Templates ask for the length of the messages once for each of them.
    if (name != "length" || !subject.is_list()) {
      spend(subject.weight());
    }
    if (expression.kind == Expression::Kind::test) {
      return Value::boolean(passes_test(name, subject, arguments));
    }
    const bool is_filter = expression.kind == Expression::Kind::filter;
    Value result =
        paid(is_filter ? apply_filter(name, subject, arguments) : call_method(name, subject, arguments));
    // These give an item of the subject, or keep track of its parts themselves.
    constexpr std::array selectors = {"get", "first", "last", "default", "d", "join"};
    const bool is_new_text = result.is_string() && std::ranges::count(selectors, name) == 0;
    if (!is_new_text && !subject.is_string()) {
      return result.part_of(subject);
    }
    result = result.made_from(subject);
    for (const Value& argument : arguments.positional) {
      result = result.made_from(argument);
    }
    return result;
  }

  Value build(const Expression& expression, const Arguments& arguments) {
    using enum Expression::Kind;
    const List& values = arguments.positional;
    if (expression.kind == list) {
      return Value::list(values);
    }
    if (expression.kind == slice) {
      return slice_of(values[0], values[1], values[2], values[3]);
    }
    if (expression.kind == dict) {
      return dict_of(values);
    }
    if (expression.name == "strftime_now") {
      return format_date(globals_.look_up(expression.name).as_string(),
                         arguments.take("format")[0].as_string());
    }
    const auto macro = macros_.find(expression.name);
    return macro != macros_.end() ? call_macro(*macro->second, arguments)
                                  : call_function(expression.name, arguments);
  }

  Scope globals_;
  std::map<std::string, const Statement*> macros_;
  Rendering output_;
  int line_ = 1;
  int depth_ = 0;
  size_t steps_ = 0;
  size_t max_steps_ = free_steps;
};

Value literal_value(const Expression& expression) {
  using enum Expression::Kind;
  if (expression.kind == literal) {
    return expression.value;
  }
  if (expression.kind == function && expression.name == "array" && !expression.operands.empty()) {
    return literal_value(expression.operands.front());
  }
  List parts;
  for (const Expression& operand : expression.operands) {
    parts.push_back(literal_value(operand));
  }
  if (expression.kind == list) {
    return Value::list(std::move(parts));
  }
  if (expression.kind == dict) {
    return dict_of(parts);
  }
  if (expression.kind == binary && expression.name == "-") {
    return apply_operator("-", parts[0], parts[1]);
  }
  throw bad_input("it has {}, which is not a literal", excerpt(expression.name));
}

}  // namespace

Value evaluate_literal(std::string_view source) {
  const Block program = parse_template(fmt::format("{{{{ {} }}}}", source));
  if (program.size() != 1) {
    throw bad_input("it is not one literal");
  }
  return literal_value(program.front().expressions.front());
}

Rendering render(const Block& program, const Members& variables) {
  return Interpreter(variables).render(program);
}

}  // namespace braid::data::text::jinja
