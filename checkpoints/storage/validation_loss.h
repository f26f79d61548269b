// A checkpoint is saved before it is evaluated, so the result is added to its folder afterwards.
#pragma once

#include "checkpoints/storage/storage_view.h"

namespace braid::checkpoints {

inline constexpr const char* validation_name = "validation.json";

struct ValidationLoss {
  double loss = 0;
  std::string data;  ///< Identifies the validation data, as only losses on the same data can be compared.
};

std::string to_json(const ValidationLoss& validation);

/// Reads the result from one checkpoint's folder. Empty if it has none that can be read.
std::optional<ValidationLoss> read_validation(const std::filesystem::path& folder);

/// The small files that are added to checkpoints, which are the result and the `keep_mark`, by step.
using Annotations = std::map<int64_t, FileSet>;

/// It has an entry for every checkpoint. Collective.
Annotations annotations_in(const StorageView& storage);

/// The step with the lowest loss on each validation data.
std::set<int64_t> best_steps_in(const Annotations& annotations);

/// The validation losses of all checkpoints, by step. Collective.
std::map<int64_t, ValidationLoss> validation_losses(const StorageView& storage);

}  // namespace braid::checkpoints
