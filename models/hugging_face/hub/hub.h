// Models on the Hugging Face Hub, which are kept in the cache that its own tools use.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace braid::models {

struct HubModel {
  std::string name;
  std::string commit;
  std::filesystem::path folder;  ///< In the cache.
  std::string note;              ///< For the user, if the Hub could not be asked for its newest commit.

  /// A name that always refers to these same files.
  std::string pinned_name() const { return name + "@" + commit; }
};

/// Whether it has the form of NAME or OWNER/NAME, with perhaps @REVISION.
bool is_hub_name(std::string_view text);

/// Finds the commit that the revision stands for, and downloads its config and tokenizer unless the cache has
/// them. Processes that want the same file wait for one of them.
HubModel fetch_hub_model(std::string_view text);

/// The same for its safetensors. An interrupted download resumes.
void fetch_hub_weights(const HubModel& model);

}  // namespace braid::models
