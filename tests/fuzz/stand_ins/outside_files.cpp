// A fuzzed job downloads nothing, and opens no tokenizer, as those have a target of their own.
#include "data/tokenizers/tokenizer.h"
#include "models/hugging_face/hub/hub.h"
#include "support/error.h"

namespace braid {

bool models::is_hub_name(std::string_view /*text*/) { return false; }

std::shared_ptr<const data::Tokenizer> data::open_tokenizer(const std::filesystem::path& /*path*/) {
  throw bad_input("there is no such tokenizer");
}

}  // namespace braid
