// Reads pretrained weights from a Hugging Face folder, or from an imported model's.
#pragma once

#include <set>

#include "checkpoints/format/safetensors.h"
#include "models/hugging_face/names.h"
#include "parallel/train_state.h"

namespace braid::models {

inline constexpr const char* single_weights_file = "model.safetensors";
inline constexpr const char* weights_index_file = "model.safetensors.index.json";

/// The files that an index names. They lie in its folder.
std::set<std::string> files_in_index(const std::filesystem::path& index);

/// The weights in a Hugging Face folder, as one safetensors file or several.
class HuggingFaceWeights {
 public:
  /// Reads the headers. It is bad input unless every parameter is there, in its shape. The spec must outlive
  /// it. The rows of the config's new tokens, which a table may lack, are the mean of the old tokens' rows.
  HuggingFaceWeights(const std::filesystem::path& folder, const ModelConfig& config, const ModelSpec& spec);

  /// The floating-point tensors that the model does not use, apart from masks and other constants.
  const std::vector<std::string>& unused() const { return unused_; }
  /// Identifies these weights, from a few values of each.
  std::string fingerprint() const;
  /// The checksum of one parameter's stored values, whatever their file, name and type.
  std::string checksum(int parameter) const;

  /// Reads only what `rank` holds.
  void load(parallel::Shards& weights, const parallel::Layout& layout, int rank) const;

 private:
  // Where a parameter lies: it is a matrix in the file, or the columns of a transposed one from `first_row`
  // on.
  struct Location {
    const checkpoints::SafetensorsReader* file = nullptr;
    checkpoints::TensorEntry matrix;
    bool is_transposed = false;
    int64_t first_row = 0;
    bool has_new_tokens = false;
  };

  void locate(const HuggingFaceTensor& tensor, Location next);
  static at::Tensor read_at(const Location& location, parallel::Rectangle area);
  int64_t stored_rows(int parameter) const;
  at::Tensor read_stored(int parameter, parallel::Rectangle area) const;
  at::Tensor read(int parameter, parallel::Rectangle area) const;
  const at::Tensor& mean_row(int table) const;

  const ModelSpec& spec_;
  std::vector<std::unique_ptr<checkpoints::SafetensorsReader>> files_;
  // By parameter: one, or one for each matrix of a stack of experts, which have equal runs of its rows.
  std::vector<std::vector<Location>> locations_;
  std::vector<std::string> unused_;
  Range new_tokens_;
  mutable std::map<int, at::Tensor> mean_rows_;  // By parameter.
};

}  // namespace braid::models
