#pragma once

#include <memory>
#include <vector>

#include "models/config.h"
#include "support/precision.h"

namespace braid {

class Model;

/// The values that `model.family` may take.
std::vector<std::string> family_names();

std::unique_ptr<Model> build_model(const ModelConfig& config, Precision precision);

std::unique_ptr<Model> gpt2(const ModelConfig& config, Precision precision);
std::unique_ptr<Model> llama(const ModelConfig& config, Precision precision);

}  // namespace braid
