// The real families need LibTorch, and tokenizers have a target of their own. Nothing is downloaded.
#include "models/families.h"

#include <algorithm>

#include "data/tokenizers/tokenizer.h"
#include "models/hugging_face/hub/hub.h"
#include "support/error.h"

namespace braid {

std::vector<std::string> family_names() { return {"gpt2", "llama", "bert", "t5", "wideresnet"}; }

const Family& family_named(std::string_view name) {
  static const std::vector<Family> all = {
      {"gpt2", Task::next_token},
      {"llama", Task::next_token, {"rope_theta", "rope_factor", "window"}},
      {"bert", Task::masked_tokens, {"token_types"}},
      {"t5", Task::source_to_target, {"max_distance", "target_sequence"}},
      {"wideresnet", Task::images}};
  const auto found = std::ranges::find(all, name, &Family::name);
  if (found == all.end()) {
    throw bad_input("there is no such family");
  }
  return *found;
}

ModelConfig completed(ModelConfig config) {
  if (config.kv_heads == 0) {
    config.kv_heads = config.heads;
  }
  return config;
}

bool is_hub_name(std::string_view /*text*/) { return false; }
HubModel fetch_hub_model(std::string_view /*text*/) { return {}; }

std::shared_ptr<const Tokenizer> open_tokenizer(const std::filesystem::path& /*path*/) {
  throw bad_input("there is no such tokenizer");
}

}  // namespace braid
