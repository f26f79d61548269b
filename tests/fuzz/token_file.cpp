#include "data/corpus/token_file.h"

#include "../data/readers/fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string content(reinterpret_cast<const char*>(data), size);
  constexpr int64_t vocab = 50257;
  const auto path = fuzzed_file("tokens.bin", content);
  allow_bad_input([&] { read_all(*data::open_bytes(path, vocab), vocab); });
  allow_bad_input([&] { read_all(*data::open_token_file(path, std::nullopt, vocab), vocab); });
  for (const char* dtype : {"uint8", "uint16", "uint32", "int64"}) {
    allow_bad_input([&] { read_all(*data::open_token_file(path, dtype, vocab), vocab); });
  }
  // Few inputs grow as long as llm.c's header, so each is also tried with that filled in.
  if (size < 12) {
    return 0;
  }
  fuzzed_file("tokens.bin", std::string(content).insert(12, 1012, '\0'));
  allow_bad_input([&] { read_all(*data::open_token_file(path, std::nullopt, vocab), vocab); });
  return 0;
}
