// A map-style PyTorch dataset, whose samples are loaded by worker processes.
#pragma once

#include "data/datasets/data_config.h"
#include "data/datasets/dataset.h"

namespace braid::data {

/// `name` is the folder to look in first, followed by "module:attribute". Keys of the samples that the model
/// does not read add to `notes`. It is bad input if the dataset cannot be opened, or if its samples have
/// randomness that their keys do not decide.
std::unique_ptr<Dataset> open_python_dataset(const std::filesystem::path& name, const SampleShape& model,
                                             const PythonConfig& config, std::vector<std::string>& notes);

}  // namespace braid::data
