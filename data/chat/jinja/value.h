// The values of a template, which behave as Python's do. Whatever Python would raise is bad input.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/tokenizers/characters/utf8.h"
#include "support/error.h"

namespace braid::data::text::jinja {

/// The limit on a value's weight (its approximate size in bytes), and on a template's output.
inline constexpr size_t max_weight = size_t{1} << 26;
/// What an item weighs beside its content. A string weighs its bytes.
inline constexpr size_t item_weight = 32;

inline constexpr int max_value_depth = 64;
inline constexpr size_t max_members = 1024;

/// Throws if `weight` is over the limit. Call it before making something so large.
void limit_weight(size_t weight);

/// Which input a value was made from, by a number that the caller gives it.
using Origin = int;
inline constexpr Origin no_origin = -1;

/// A stretch of text that was made from one input.
struct Trace {
  Extent extent;
  Origin origin = no_origin;
};

class Value;
using List = std::vector<Value>;
using Members = std::vector<std::pair<std::string, Value>>;

/// Cheap to copy. Only a namespace can change, and nothing can hold one, so there are no cycles.
class Value {
 public:
  enum class Kind { undefined, none, boolean, integer, real, string, list, dict, name_space };

  Value() = default;
  /// Each kind has its own factory function, as C++ would turn too many things into others.
  static Value undefined(std::string name);
  static Value none();
  static Value boolean(bool truth);
  static Value integer(int64_t number);
  static Value real(double number);
  /// One beyond 64 bits is a real, but is written with its own digits.
  static Value long_integer(double number, std::string digits);
  static Value string(std::string_view text);
  static Value list(List items);
  static Value dict(const Members& members);
  static Value name_space(const Members& members);

  Kind kind() const { return kind_; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  /// Neither undefined nor none.
  bool is_given() const { return is_defined() && kind_ != Kind::none; }
  bool is_intact() const { return kind_ == Kind::boolean || kind_ == Kind::integer; }
  bool is_number() const { return is_intact() || kind_ == Kind::real; }
  bool is_string() const { return kind_ == Kind::string; }
  bool is_list() const { return kind_ == Kind::list; }
  bool is_dict() const { return kind_ == Kind::dict; }
  bool is_true() const;

  /// These throw if it is of another kind.
  int64_t as_integer() const;
  double as_real() const;
  const std::string& as_string() const;
  const List& as_list() const;
  const Members& as_members() const;

  /// Of a dict or a namespace. Anything else has none, except that asking what is undefined throws.
  Value member(std::string_view key) const;
  /// Of a namespace.
  void set_member(const std::string& key, const Value& value) const;
  /// What a loop goes over: characters, items or keys.
  List elements() const;

  /// The same value, of which all is from `origin`.
  Value from(Origin origin) const;
  /// The same value, as a part of `whole`: it is from the same input.
  Value part_of(const Value& whole) const;
  /// The same value, as the result of an operation on `source`: new text is from the same inputs.
  Value made_from(const Value& source) const;

  /// Of a `long_integer`. Empty for any other number.
  std::string_view digits() const;
  size_t weight() const;
  /// "found a list where a string is needed"
  Error mismatch(std::string_view needed) const;

  bool operator==(const Value& other) const;

 private:
  friend struct TracedText;
  struct Content;
  explicit Value(Kind kind, Content content);
  static void admit(Content& content, const Value& item);
  Origin first_origin() const;

  Kind kind_ = Kind::undefined;
  Origin origin_ = no_origin;
  int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<Content> content_;
};

/// Text that knows which input each stretch is from.
struct TracedText {
  std::string text;
  std::vector<Trace> traces;  ///< In order. An empty input leaves an empty one.

  /// Writes the value as `to_text` does.
  void append(const Value& value);
  Value value() &&;
};

struct JsonStyle {
  int64_t indent = -1;  ///< A negative one gives one line.
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sorts_keys = false;
  bool is_ascii_only = false;
};

/// As Python's `str`, except that what is undefined is empty.
std::string to_text(const Value& value);
/// As Python's `json.dumps`.
std::string to_json(const Value& value, const JsonStyle& style = {});

/// What Python's `strip` takes away.
bool is_python_space(char32_t character);

struct Arguments {
  List positional;
  Members named;

  /// The arguments in the order of `names`, undefined where left out. Any other is refused.
  template <class... Names>
  std::array<Value, sizeof...(Names)> take(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    match(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
  void match(std::span<const std::string_view> names, std::span<Value> values) const;
};

}  // namespace braid::data::text::jinja
