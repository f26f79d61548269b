#include "config/toml_limits.h"

#include <algorithm>

#include "support/error.h"
#include "support/units.h"

namespace braid {
namespace {

// The place of the last byte of the string or comment that starts at `start`, or `start` if none does.
size_t end_of_quoted(std::string_view text, size_t start) {
  const char mark = text[start];
  if (mark == '#') {
    return std::min(text.find('\n', start), text.size()) - 1;
  }
  if (mark != '"' && mark != '\'') {
    return start;
  }
  const std::string triple(3, mark);
  const bool is_multiline = text.substr(start).starts_with(triple);
  for (size_t at = start + (is_multiline ? 3 : 1); at < text.size(); ++at) {
    if (text[at] == '\\' && mark == '"') {
      ++at;
    } else if (!is_multiline && text[at] == mark) {
      return at;
    } else if (is_multiline && text.substr(at).starts_with(triple)) {
      // The string itself may end in a quotation mark or two.
      return std::min({text.find_first_not_of(mark, at), text.size(), at + 5}) - 1;
    }
  }
  return text.size();
}

}  // namespace

void check_toml_limits(std::string_view text, const std::string& source) {
  int brackets = 0;
  int parts = 1;
  int items = 0;
  for (size_t at = 0; at < text.size(); at = end_of_quoted(text, at) + 1) {
    const auto is_one_of = [&](std::string_view marks) {
      return marks.find(text[at]) != std::string_view::npos;
    };
    if (!is_one_of(".=,[]{}\n")) {
      continue;
    }
    parts = is_one_of(".") ? parts + 1 : 1;
    brackets += is_one_of("[{") ? 1 : is_one_of("]}") && brackets > 0 ? -1 : 0;
    items += is_one_of(".=,[{") ? 1 : 0;
    const auto refusal = [&](const std::string& excess) {
      return bad_input("{}:{}: {}", source, 1 + std::ranges::count(text.substr(0, at), '\n'), excess);
    };
    if (parts > most_toml_depth) {
      throw refusal(fmt::format("a key has more dotted parts than the limit of {}", most_toml_depth));
    }
    if (brackets > most_toml_depth) {
      throw refusal(fmt::format("the nesting is deeper than the limit of {} levels", most_toml_depth));
    }
    if (items > most_toml_items) {
      throw refusal(
          fmt::format("there are more keys and values than the limit of {}", format_count(most_toml_items)));
    }
  }
}

}  // namespace braid
