#include "models/common/pretrained.h"

#include "models/common/imported_family.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/config_mapper.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::models {

bool has_model_config(const std::filesystem::path& folder) {
  return is_present(folder / "config.json") || is_imported_folder(folder);
}

ModelConfig read_pretrained(const std::filesystem::path& folder, const std::string& source,
                            std::string_view next_step) {
  if (is_imported_folder(folder)) {
    return imported_config(open_imported(folder));
  }
  try {
    return read_hugging_face_config(folder);
  } catch (const NoSuchFamily& error) {
    const std::string argument = source.starts_with('-') ? "./" + source : source;
    throw bad_input(
        "{} in its built-in families. Import the model into a new folder OUT, and {}:\n"
        "  python -m braid import {} OUT",
        error.what(), next_step, quoted_for_shell(argument));
  }
}

}  // namespace braid::models
