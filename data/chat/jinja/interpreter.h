// Renders a parsed Jinja template.
#pragma once

#include "data/chat/jinja/syntax.h"
#include "data/tokenizers/characters/utf8.h"

namespace braid::data::text::jinja {

struct Rendering : TracedText {
  /// What the `generation` blocks wrote, in order.
  std::vector<Extent> generated;
};

class TooManySteps : public Error {
 public:
  explicit TooManySteps(const Error& error) : Error(error) {}
};

/// Runs a template, within limits on its depth, steps and output. Whatever goes wrong is bad input with the
/// line. `strftime_now` formats the variable of that name, which is a date such as "2025-12-31".
Rendering render(const Block& program, const Members& variables);

/// The value of a list or a dict as Python or NumPy writes it. Anything but literals is bad input.
Value evaluate_literal(std::string_view source);

}  // namespace braid::data::text::jinja
