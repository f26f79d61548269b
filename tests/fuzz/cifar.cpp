#include "data/readers/cifar.h"

#include "../data/readers/fuzzing.h"

namespace braid {
namespace {

void try_to_read(const std::string& content) {
  const auto path = fuzzed_file("images.bin", content);
  for (const data::CorpusConfig& config :
       {data::CorpusConfig{.format = data::DataFormat::cifar10},
        data::CorpusConfig{.format = data::DataFormat::cifar100},
        data::CorpusConfig{.format = data::DataFormat::cifar100, .coarse_labels = true}}) {
    allow_bad_input([&] {
      const auto images = data::open_cifar(path, config);
      std::array<uint8_t, data::Images::bytes> pixels{};
      for (int64_t index = 0; index < images->size(); ++index) {
        if (images->read(index, pixels) >= images->classes()) {
          std::abort();
        }
      }
    });
  }
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string content(reinterpret_cast<const char*>(data), size);
  try_to_read(content);
  // Few inputs are whole records, so each is also tried with the rest of them filled in.
  for (const size_t record_bytes : {3073, 3074}) {
    try_to_read(content + std::string(2 * record_bytes - size % record_bytes, '\0'));
  }
  return 0;
}
