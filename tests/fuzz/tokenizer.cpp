// An input is a tokenizer.json, and after a NUL perhaps a text for it.
#include <cstdlib>
#include <numeric>

#include "data/tokenizers/assembly.h"

namespace braid {
namespace {

constexpr std::string_view sample =
    " Hé said:  it's 42 \u00A0e\u0301\u0323 中文 İ ﬁ👩‍👧<s> ab[MASK] </s>\r\n\t";

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

void check(const data::Tokenizer& tokenizer, std::string_view text) {
  const std::vector<data::Token> ids = tokenizer.encode(text);
  for (const data::Token id : ids) {
    require(id >= 0 && id < tokenizer.size());
  }
  require(tokenizer.encode(text) == ids);

  std::vector<data::Token> any_ids(64);
  std::iota(any_ids.begin(), any_ids.end(), -2);
  for (const std::string& decoded : {tokenizer.decode(ids, false), tokenizer.decode(any_ids, true)}) {
    require(data::text::repair_utf8(decoded) == decoded);
  }
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t end = std::min(input.find('\0'), size);
  try {
    const auto tokenizer = data::text::assemble(
        data::text::parts_from_tokenizer_json(std::string(input.substr(0, end))), {}, "");
    check(*tokenizer, sample);
    check(*tokenizer, input.substr(std::min(end + 1, size)));
  } catch (const Error& error) {
    require(error.status() == ExitStatus::bad_input);
  }
  return 0;
}
