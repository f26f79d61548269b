// Builds models only to plan for them.
#pragma once

#include <memory>

#include "models/config.h"
#include "parallel/plan/length_profile.h"

namespace braid::cli {

/// The kind of device whose kernels give a model its costs. An older GPU has no flash attention.
enum class Hardware { cpu, older_gpu, gpu };

/// The spec of a model that will never run. It allocates no weights. The last two are for
/// `Model::pack_samples`.
std::shared_ptr<const ModelSpec> spec_for(const models::ModelConfig& config, Precision precision,
                                          Hardware hardware, const std::optional<LengthProfile>& lengths = {},
                                          std::optional<double> dpo_beta = {});

}  // namespace braid::cli
