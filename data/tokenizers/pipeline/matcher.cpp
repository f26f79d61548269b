#include "data/tokenizers/pipeline/matcher.h"

namespace braid::data::text {

Pattern literal_pattern(std::string wanted) {
  return [wanted = std::move(wanted)](std::string_view text, size_t from) -> std::optional<Extent> {
    const size_t begin = find_text(text, wanted, from);
    if (begin == std::string_view::npos) {
      return std::nullopt;
    }
    return Extent{begin, begin + wanted.size()};
  };
}

Pattern pattern_from(const JsonValue& entry) {
  return entry["String"] ? literal_pattern(entry["String"].string())
                         : compile_pattern(entry["Regex"].string());
}

std::string replace_matches(std::string_view text, const Pattern& pattern, std::string_view replacement) {
  std::string result;
  size_t done = 0;
  each_match(pattern, text, [&](Extent match) {
    result.append(text, done, match.begin - done).append(replacement);
    done = match.end;
    limit_growth(text.size(), result.size());
  });
  result += text.substr(done);
  return result;
}

void limit_growth(size_t before, size_t after) {
  constexpr size_t factor = 64;
  if (after <= factor * (before + 16)) {
    return;
  }
  throw bad_input("it makes {} bytes of text more than {} times as long; correct its replacements", before,
                  factor);
}

}  // namespace braid::data::text
