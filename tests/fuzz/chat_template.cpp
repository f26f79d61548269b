// An input is a template, and after a NUL perhaps what the assistant says.
#include <cstdlib>

#include "data/chat/chat.h"
#include "data/tokenizers/characters/utf8.h"
#include "support/error.h"

namespace {

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string input(reinterpret_cast<const char*>(data), size);
  const size_t end = std::min(input.find('\0'), size);
  const data::Chat messages = {{{"system", "Be brief."},
                                {"user", " Où? "},
                                {"assistant", data::text::repair_utf8(input.substr(std::min(end + 1, size)))},
                                {"user", "中文"},
                                {"assistant", "\nThere. "}}};
  try {
    const data::ChatTemplate chat(input.substr(0, end), "", data::byte_tokenizer(), "2025-12-31");
    const std::string rendered = chat.render(messages, true);
    require(data::text::repair_utf8(rendered) == rendered);
    const data::MaskedTokens marked = chat.encode(messages, std::nullopt);
    require(marked.loss_mask.size() == marked.tokens.size());
    require(marked.tokens == data::byte_tokenizer()->encode(chat.render(messages, false)));
  } catch (const Error& error) {
    require(error.status() == ExitStatus::bad_input);
  }
  return 0;
}
