// What a template can do with values. A name that is not supported is bad input.
#pragma once

#include "data/chat/jinja/value.h"

namespace braid::data::text::jinja {

/// Arithmetic, `~`, a comparison, `in` or `not in`.
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);
/// `subject[key]`, which is undefined if there is no such item.
Value item_of(const Value& subject, const Value& key);
/// `subject[start:stop:step]`
Value slice_of(const Value& subject, const Value& start, const Value& stop, const Value& step);

Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments);
bool passes_test(const std::string& name, const Value& subject, const Arguments& arguments);

/// Of a string or a dict.
Value call_method(const std::string& name, const Value& subject, const Arguments& arguments);
/// `namespace`, `dict`, `range` or `raise_exception`.
Value call_function(const std::string& name, const Arguments& arguments);

/// As C's `strftime`, for the start of a day such as "2025-12-31".
Value format_date(const std::string& date, const std::string& format);

/// The template has called `raise_exception`.
class Refusal : public Error {
 public:
  explicit Refusal(const std::string& message) : Error(ExitStatus::bad_input, message) {}
};

}  // namespace braid::data::text::jinja
