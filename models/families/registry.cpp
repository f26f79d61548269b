// The list of built-in families. To add one, define `Family NAME_family()` in a new file in this folder, and
// give it a line here. Messages list the families in this order.
#include "models/families.h"

// Declares the function and calls it, so that a family needs no header.
#define BRAID_FAMILY(function) \
  extern Family function();    \
  families.push_back(function())

namespace braid::models {

std::vector<Family> built_in_families() {
  std::vector<Family> families;
  BRAID_FAMILY(gpt2_family);
  BRAID_FAMILY(gpt_neo_family);
  BRAID_FAMILY(opt_family);
  BRAID_FAMILY(llama_family);
  BRAID_FAMILY(qwen2_family);
  BRAID_FAMILY(qwen3_family);
  BRAID_FAMILY(mistral_family);
  BRAID_FAMILY(gemma2_family);
  BRAID_FAMILY(gemma3_family);
  BRAID_FAMILY(phi3_family);
  BRAID_FAMILY(granite_family);
  BRAID_FAMILY(mixtral_family);
  BRAID_FAMILY(qwen3_moe_family);
  BRAID_FAMILY(granite_moe_family);
  BRAID_FAMILY(bert_family);
  BRAID_FAMILY(roberta_family);
  BRAID_FAMILY(t5_family);
  BRAID_FAMILY(wideresnet_family);
  return families;
}

}  // namespace braid::models
