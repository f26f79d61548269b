#include "runtime/resume/saved_config.h"

#include "config/schema/model_table.h"
#include "models/imported/imported_model.h"

namespace braid::runtime {
namespace {

std::shared_ptr<const models::ImportedModel> find_imported(const checkpoints::Manifest& manifest,
                                                           const std::filesystem::path& checkpoint,
                                                           const NamedBase& base) {
  std::vector<std::filesystem::path> folders;
  if (base.folder) {
    folders.push_back(*base.folder);
  }
  if (const auto last = manifest.job.find("model.from"); last != manifest.job.end()) {
    folders.emplace_back(last->second);
  }
  std::string causes;
  for (const std::filesystem::path& folder : folders) {
    if (!models::is_imported_folder(folder)) {
      causes += fmt::format("\n  {} has no {}", folder.string(), models::graph_file);
      continue;
    }
    auto imported = models::open_imported(folder);
    if (config::describes_graph(manifest.job, *imported)) {
      return imported;
    }
    causes += fmt::format("\n  {} has another graph or other constants", folder.string());
  }
  throw bad_input(
      "the checkpoint {} needs the imported model's {} and {}, which were too large for it to carry:{}\n"
      "  Restore that folder, or name a copy of it with {}.",
      checkpoint.string(), models::graph_file, models::constants_file, causes, base.option);
}

}  // namespace

models::ModelConfig saved_config(const checkpoints::Manifest& manifest, const models::ModelFiles& files,
                                 const std::filesystem::path& folder, const NamedBase& base) {
  std::shared_ptr<const models::ImportedModel> imported;
  if (config::describes_imported_model(manifest.job)) {
    imported = files.imported(folder);
    if (!imported) {
      imported = find_imported(manifest, folder, base);
    }
  }
  return config::model_from_settings(manifest.job, folder / checkpoints::manifest_name, imported);
}

}  // namespace braid::runtime
