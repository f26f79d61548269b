// The model that a checkpoint describes, for commands that have no job file or another model in it.
#pragma once

#include "checkpoints/format/manifest.h"
#include "models/config.h"
#include "models/hugging_face/model_files.h"

namespace braid::runtime {

/// Where the user says that a checkpoint's base model is now.
struct NamedBase {
  std::optional<std::filesystem::path> folder;
  const char* option = "";  ///< The key or the flag that names it, for messages.
};

/// `files` are those that the checkpoint in `folder` carries. An imported model that was too large to be
/// among them is looked for in `base`, and then where it last was. It is bad input if neither has it.
models::ModelConfig saved_config(const checkpoints::Manifest& manifest, const models::ModelFiles& files,
                                 const std::filesystem::path& folder, const NamedBase& base);

}  // namespace braid::runtime
