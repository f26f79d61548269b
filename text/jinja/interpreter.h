#pragma once

#include "text/characters/utf8.h"
#include "text/jinja/syntax.h"

namespace braid::text::jinja {

struct Rendering {
  std::string text;
  /// What the `generation` blocks wrote, in order.
  std::vector<Extent> generated;
};

/// Runs a template, within limits on its depth, steps and output. Whatever goes wrong is bad input with the
/// line.
Rendering render(const Block& program, const Members& variables);

}  // namespace braid::text::jinja
