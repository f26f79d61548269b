#include "data/tokenizers/characters/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <memory>

#include "support/error.h"

namespace braid::data::text {
namespace {

constexpr size_t max_stack_bytes = size_t{64} << 20;

// The escapes whose classes differ between the two libraries: PCRE2's \s takes U+180E, for one.
std::string translate_escape(char letter, bool is_in_class) {
  constexpr std::string_view word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
  // Spelled out where they can be, as PCRE2 knows White_Space only from 10.40 on.
  constexpr std::string_view space = R"(\t-\r\x85\p{Z})";
  if (letter == 's') {
    return is_in_class ? std::string(space) : fmt::format("[{}]", space);
  }
  if (letter == 'S') {
    return is_in_class ? R"(\P{White_Space})" : fmt::format("[^{}]", space);
  }
  if (letter == 'h') {
    return R"(\p{ASCII_Hex_Digit})";
  }
  if (letter == 'H') {
    return R"(\P{ASCII_Hex_Digit})";
  }
  if (letter == 'v') {
    return R"(\x0B)";
  }
  if (letter == 'w') {
    return is_in_class ? std::string(word) : fmt::format("[{}]", word);
  }
  if (letter == 'W' && !is_in_class) {
    return fmt::format("[^{}]", word);
  }
  return {'\\', letter};
}

std::string translate(std::string_view source) {
  const auto unsupported = [&](std::string_view what) {
    return bad_input("the pattern {} has {}, which is not supported; write it another way", excerpt(source),
                     what);
  };
  std::string result;
  int classes = 0;
  for (size_t at = 0; at < source.size();) {
    const std::string_view rest = source.substr(at);
    size_t taken = 1;
    if (rest.starts_with("\\p{") || rest.starts_with("\\P{") || rest.starts_with("\\x{") ||
        (classes > 0 && rest.starts_with("[:"))) {
      taken = std::min(rest.find(rest[0] == '[' ? ']' : '}'), rest.size() - 1) + 1;
      result += rest.substr(0, taken);
    } else if (rest.starts_with("\\u") && rest.size() >= 6) {
      taken = 6;
      result += fmt::format("\\x{{{}}}", rest.substr(2, 4));
    } else if (rest[0] == '\\' && rest.size() > 1) {
      taken = 2;
      result += translate_escape(rest[1], classes > 0);
    } else if (classes > 0 && (rest.starts_with("[^") || rest.starts_with("&&"))) {
      throw unsupported("a negation or an intersection inside a class");
    } else if (classes == 0 && rest.starts_with("}+")) {
      throw unsupported("a + after a count");
    } else if (rest[0] == '[') {
      // A class inside another adds to it.
      if (classes++ == 0) {
        result += '[';
      }
    } else if (rest[0] == ']' && classes > 0) {
      if (--classes == 0) {
        result += ']';
      }
    } else {
      result += rest[0];
    }
    at += taken;
  }
  return result;
}

std::string reason_for(int code) {
  std::array<PCRE2_UCHAR, 256> words{};
  pcre2_get_error_message(code, words.data(), words.size());
  return reinterpret_cast<const char*>(words.data());
}

// What a thread needs in order to match.
struct Workspace {
  pcre2_match_data* match = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);
  pcre2_jit_stack* stack = pcre2_jit_stack_create(size_t{32} << 10, max_stack_bytes, nullptr);

  Workspace() { pcre2_jit_stack_assign(context, nullptr, stack); }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    pcre2_jit_stack_free(stack);
    pcre2_match_context_free(context);
    pcre2_match_data_free(match);
  }
};

}  // namespace

Pattern compile_pattern(std::string_view source) {
  const std::string translated = translate(source);
  constexpr uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()),
                                                       translated.size(), options, &error, &offset, nullptr),
                                         pcre2_code_free);
  if (!code) {
    throw bad_input("the pattern {} is not a regular expression: {}; correct it", excerpt(source),
                    reason_for(error));
  }
  // Where a system forbids JIT compilation, the interpreter finds the same matches.
  const auto match = pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE) == 0 ? pcre2_jit_match : pcre2_match;

  return [code, match, name = excerpt(source)](std::string_view text, size_t from) -> std::optional<Extent> {
    thread_local const Workspace workspace;
    const int result = match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                             PCRE2_NO_UTF_CHECK, workspace.match, workspace.context);
    if (result == PCRE2_ERROR_NOMATCH) {
      return std::nullopt;
    }
    if (result < 0) {
      throw bad_input("the pattern {} gave up on the text {}: {}; simplify it, or shorten the text", name,
                      excerpt(text.substr(from)), reason_for(result));
    }
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(workspace.match);
    const size_t begin = std::max(ends[0], from);
    return Extent{begin, std::max(ends[1], begin)};
  };
}

}  // namespace braid::data::text
