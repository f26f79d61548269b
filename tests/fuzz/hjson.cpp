#include <cstdlib>

#include "config/deepspeed/hjson.h"
#include "support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const std::string text(reinterpret_cast<const char*>(data), size);
    for (const auto& [key, setting] : braid::config::deepspeed::parse_hjson(text, "ds.json")) {
      if (key.empty() || !setting.origin.starts_with("ds.json:")) {
        std::abort();
      }
    }
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) {
      std::abort();
    }
  }
  return 0;
}
