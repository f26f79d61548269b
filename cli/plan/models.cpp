#include "cli/plan/models.h"

#include "kernels/cuda/footprint.h"
#include "models/families.h"
#include "parallel/nn/model.h"

namespace braid::cli {

std::shared_ptr<const ModelSpec> spec_for(const models::ModelConfig& config, Precision precision,
                                          Hardware hardware, const std::optional<LengthProfile>& lengths,
                                          std::optional<double> dpo_beta) {
  static const kernels::GpuFootprint with_flash_attention(true);
  static const kernels::GpuFootprint without(false);
  const std::shared_ptr<Model> model = models::build_model(config, precision);
  // In fp64, GPUs run the same plain kernels as CPUs.
  if (hardware != Hardware::cpu && precision != Precision::fp64) {
    model->describe_with(hardware == Hardware::gpu ? with_flash_attention : without);
  }
  if (lengths) {
    model->pack_samples(*lengths, dpo_beta);
  }
  return {model, &model->spec()};
}

}  // namespace braid::cli
