// Tokenizers have a fuzz target of their own, and nothing is downloaded.
#include "data/tokenizers/tokenizer.h"
#include "models/hugging_face/hub/hub.h"
#include "support/error.h"

namespace braid {

bool is_hub_name(std::string_view /*text*/) { return false; }
models::HubModel fetch_hub_model(std::string_view /*text*/) { return {}; }

std::shared_ptr<const data::Tokenizer> open_tokenizer(const std::filesystem::path& /*path*/) {
  throw bad_input("there is no such tokenizer");
}

}  // namespace braid
