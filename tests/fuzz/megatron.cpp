#include "data/readers/megatron.h"

#include "../data/readers/fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string content(reinterpret_cast<const char*>(data), size);
  constexpr int64_t vocab = 100;
  static const auto prefix = fuzzed_file("pair.bin", std::string("\1\0\0\0\0\0\0\0", 8)).replace_extension();
  // Each input is tried as a whole index, and as what follows the magic number and the version.
  for (const std::string& start : {std::string(), std::string("MMIDIDX\0\0\1\0\0\0\0\0\0\0", 17)}) {
    fuzzed_file("pair.idx", start + content);
    allow_bad_input([&] {
      const auto tokens = data::open_megatron(prefix, std::nullopt, vocab, /*finds_documents=*/true);
      read_all(*tokens, vocab);
      for (const int64_t position : tokens->document_starts(1, tokens->size())) {
        if (position < 1 || position >= tokens->size()) {
          std::abort();
        }
      }
    });
  }
  return 0;
}
