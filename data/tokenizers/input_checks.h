// Checks on the values in tokenizers' files, and the wording of errors in those files and in chat templates.
#pragma once

#include "data/tokenizers/tokenizer.h"
#include "support/error.h"
#include "support/json.h"

namespace braid::data::text {

inline Token token_id_from(const JsonValue& value) { return static_cast<Token>(value.integer(0, INT32_MAX)); }

/// The error for a name that is not among the `supported` ones.
inline Error unsupported_value(const JsonValue& value, std::string_view supported) {
  return value.error(
      fmt::format("only {} are supported; use another tokenizer, or train on token files", supported));
}

/// Returns the result of `work`, and puts `subject` in front of any error that it throws.
template <class Work>
auto with_subject(std::string_view subject, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}: {}", subject, error.what()));
  }
}

}  // namespace braid::data::text
