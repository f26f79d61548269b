#include <cstdlib>

#include "models/hugging_face/peft_config.h"
#include "support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid::models;
  PeftConfig config;
  try {
    config = parse_peft_config({reinterpret_cast<const char*>(data), size}, adapter_config_file);
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) {
      std::abort();
    }
    return 0;
  }
  is_in_chosen_layers(config, "model.layers.1.mlp.up_proj");
  const PeftConfig again = parse_peft_config(peft_config_text(config), adapter_config_file);
  if (!(again.lora.scale() > 0) || again.lora.scale() != config.lora.scale() ||
      again.lora.targets != config.lora.targets || again.trained_tokens != config.trained_tokens) {
    std::abort();
  }
  return 0;
}
