#include <algorithm>
#include <cmath>

#include "data/chat/jinja/builtins.h"
#include "data/tokenizers/characters/utf8.h"

namespace braid::data::text::jinja {
namespace {

bool contains(const Value& container, const Value& wanted) {
  if (container.is_string()) {
    return find_text(container.as_string(), wanted.as_string()) != std::string::npos;
  }
  if (container.is_dict()) {
    return wanted.is_string() && container.member(wanted.as_string()).is_defined();
  }
  const List elements = container.elements();
  return std::ranges::find(elements, wanted) != elements.end();
}

std::partial_ordering compare(const Value& left, const Value& right) {
  if (left.is_string()) {
    return left.as_string() <=> right.as_string();
  }
  if (left.is_intact() && right.is_intact()) {
    return left.as_integer() <=> right.as_integer();
  }
  return left.as_real() <=> right.as_real();
}

Value repeat(const Value& subject, int64_t count) {
  const size_t times = subject.weight() == 0 ? 0 : std::clamp<int64_t>(count, 0, max_weight + 1);
  limit_weight(subject.weight() * times);
  if (subject.is_string()) {
    std::string text;
    for (size_t i = 0; i < times; ++i) {
      text += subject.as_string();
    }
    return Value::string(text);
  }
  const List& once = subject.as_list();
  List items;
  for (size_t i = 0; i < times; ++i) {
    items.insert(items.end(), once.begin(), once.end());
  }
  return Value::list(std::move(items));
}

// Division rounds down, as in Python.
int64_t whole_arithmetic(std::string_view symbol, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (left == INT64_MIN) {
    overflows = true;
  } else {
    const bool is_rounded_up = left % right != 0 && (left < 0) != (right < 0);
    result =
        symbol == "%" ? left % right + (is_rounded_up ? right : 0) : left / right - (is_rounded_up ? 1 : 0);
  }
  if (overflows) {
    throw bad_input("{} {} {} does not fit in 64 bits", left, symbol, right);
  }
  return result;
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "**" || (symbol == "%" && left.is_string())) {
    throw bad_input("{} is not supported", symbol == "%" ? "formatting with %" : "the operator **");
  }
  const double a = left.as_real();
  const double b = right.as_real();
  if (b == 0 && (symbol[0] == '/' || symbol == "%")) {
    throw bad_input("it divides by zero");
  }
  if (symbol == "/") {
    return Value::real(a / b);
  }
  if (left.is_intact() && right.is_intact()) {
    return Value::integer(whole_arithmetic(symbol, left.as_integer(), right.as_integer()));
  }
  if (symbol == "+" || symbol == "-") {
    return Value::real(symbol == "+" ? a + b : a - b);
  }
  if (symbol == "*") {
    return Value::real(a * b);
  }
  return Value::real(symbol == "%" ? a - b * std::floor(a / b) : std::floor(a / b));
}

// Where each character starts, and then where the last one ends.
std::vector<size_t> boundaries_of(std::string_view text) {
  std::vector<size_t> boundaries;
  for (size_t at = 0; at < text.size(); at += character_size(text[at])) {
    boundaries.push_back(at);
  }
  boundaries.push_back(text.size());
  return boundaries;
}

template <class Visit>
void each_in_slice(int64_t size, const Value& start, const Value& stop, const Value& step, Visit visit) {
  const int64_t stride = step.is_given() ? std::clamp(step.as_integer(), -size - 1, size + 1) : 1;
  if (stride == 0) {
    throw bad_input("the step of a slice is 0");
  }
  const int64_t least = stride > 0 ? 0 : -1;
  const int64_t most = size + least;
  const auto bound = [&](const Value& given, int64_t otherwise) {
    if (!given.is_given()) {
      return otherwise;
    }
    return std::clamp(given.as_integer() + (given.as_integer() < 0 ? size : 0), least, most);
  };
  const int64_t end = bound(stop, stride > 0 ? most : least);
  for (int64_t i = bound(start, stride > 0 ? least : most); stride > 0 ? i < end : i > end; i += stride) {
    visit(i);
  }
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==") {
    return Value::boolean(left == right);
  }
  if (symbol == "!=") {
    return Value::boolean(left != right);
  }
  if (symbol == "<") {
    return Value::boolean(std::is_lt(compare(left, right)));
  }
  if (symbol == "<=") {
    return Value::boolean(std::is_lteq(compare(left, right)));
  }
  if (symbol == ">") {
    return Value::boolean(std::is_gt(compare(left, right)));
  }
  if (symbol == ">=") {
    return Value::boolean(std::is_gteq(compare(left, right)));
  }
  if (symbol == "in") {
    return Value::boolean(contains(right, left));
  }
  if (symbol == "not in") {
    return Value::boolean(!contains(right, left));
  }
  if (symbol == "+" && left.is_string() && !right.is_string()) {
    throw right.mismatch("a string");
  }
  if (symbol == "~" || (symbol == "+" && left.is_string())) {
    TracedText both;
    both.append(left);
    both.append(right);
    return std::move(both).value();
  }
  if (symbol == "+" && left.is_list()) {
    List items = left.elements();
    for (const Value& item : right.as_list()) {
      items.push_back(item.part_of(right));
    }
    return Value::list(std::move(items));
  }
  if (symbol == "*" && (left.is_string() || left.is_list())) {
    return repeat(left, right.as_integer());
  }
  if (symbol == "*" && (right.is_string() || right.is_list())) {
    return repeat(right, left.as_integer());
  }
  return arithmetic(symbol, left, right);
}

Value item_of(const Value& subject, const Value& key) {
  if (key.is_string()) {
    return subject.member(key.as_string());
  }
  if (!subject.is_defined()) {
    throw subject.mismatch("a list");
  }
  if (!key.is_intact() || !(subject.is_list() || subject.is_string())) {
    return {};
  }
  const int64_t size = subject.is_list() ? std::ssize(subject.as_list())
                                         : static_cast<int64_t>(count_characters(subject.as_string()));
  const int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
  if (index < 0 || index >= size) {
    return Value::undefined(fmt::format("item {}", key.as_integer()));
  }
  if (subject.is_list()) {
    return subject.as_list()[index].part_of(subject);
  }
  return slice_of(subject, Value::integer(index), Value::integer(index + 1), {});
}

Value slice_of(const Value& subject, const Value& start, const Value& stop, const Value& step) {
  if (subject.is_string()) {
    const std::vector<size_t> boundaries = boundaries_of(subject.as_string());
    std::string text;
    each_in_slice(std::ssize(boundaries) - 1, start, stop, step, [&](int64_t i) {
      text += Extent{boundaries[i], boundaries[i + 1]}.of(subject.as_string());
    });
    return Value::string(text).made_from(subject);
  }
  const List& all = subject.as_list();
  List items;
  each_in_slice(std::ssize(all), start, stop, step,
                [&](int64_t i) { items.push_back(all[i].part_of(subject)); });
  return Value::list(std::move(items));
}

}  // namespace braid::data::text::jinja
