// A model that was exported from PyTorch: all of its folder that the engine needs, except the weights.
#pragma once

#include "checkpoints/format/safetensors.h"
#include "models/imported/graph.h"

namespace braid {
class Model;
}  // namespace braid

namespace braid::models {

struct ModelConfig;

inline constexpr const char* graph_file = "graph.json";
inline constexpr const char* constants_file = "constants.safetensors";

inline constexpr int64_t max_constants_bytes = int64_t{1} << 30;

struct ImportedModel {
  Graph graph;
  std::string graph_text;
  std::string constants_bytes;  ///< The whole file.
  std::string checksum;         ///< Of both files.
  /// Where each constant lies in `constants_bytes`.
  std::map<std::string, checkpoints::RawTensor> constants;
  std::string origin;  ///< The folder or the checkpoint that it came from, for messages.
};

/// Whether the folder has a graph.json.
bool is_imported_folder(const std::filesystem::path& folder);

/// Both throw bad input if a file is damaged or past a limit.
std::shared_ptr<const ImportedModel> open_imported(const std::filesystem::path& folder);
std::shared_ptr<const ImportedModel> parse_imported(std::string graph_text, std::string constants_bytes,
                                                    const std::string& origin);

/// Declares the fields of `config.imported` and adds its blocks, for `config.sequence` positions and
/// BatchNorm groups of `config.norm_group`. The caller freezes the parameters whose role says so. It throws
/// bad input if a node's arguments or shapes are wrong.
void build_imported(Model& model, const ModelConfig& config);

}  // namespace braid::models
