#include <cstdlib>

#include "models/hugging_face/config.h"
#include "support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const braid::models::ModelConfig model =
        braid::models::parse_hugging_face_config({reinterpret_cast<const char*>(data), size}, "config.json");
    if (model.layers < 1 || model.hidden < 1 || model.heads < 1 || model.sequence < 1) {
      std::abort();
    }
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) {
      std::abort();
    }
  }
  return 0;
}
